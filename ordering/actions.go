package ordering

import "time"

// ActionKind says why an event is not sent.
type ActionKind uint8

const (
	// Park is for an event that Holds blocks.
	Park ActionKind = iota
	// Reject is for an event that the sink rejected, or whose Item has a Refusal.
	Reject
	// Expire is for an event whose Deadline has passed.
	Expire
	// Defer is for an event that has to wait, and should do so in the store. The caller must resolve it before the next action.
	Defer
)

// Action hands the caller an event that will not be sent. The caller parks it or sends it elsewhere and then calls
// Resolve, or else calls Refuse. That may take any time. Until then the event is unsettled, and no later event of its
// aggregate is sent. Each aggregate's actions come in order.
type Action struct {
	Kind ActionKind
	Item Item
	// Reason is set for Reject, and may be for Defer. Deadline is set for Expire.
	Reason   error
	Deadline time.Time
	// RetryAt is when to try a deferred event again. It is zero if the event waits for its lane.
	RetryAt time.Time
	// Follows is set if an earlier action of the aggregate was unresolved when this one was queued.
	Follows bool

	index uint64
}

// NextAction returns the next action, or false if there is none. No call starts until the caller has taken them all.
// If the caller parks the event, it must update Holds before it calls Resolve.
func (w *Window) NextAction() (Action, bool) {
	for len(w.actions) > 0 {
		action := w.actions[0]
		w.actions[0] = Action{}
		w.actions = w.actions[1:]
		switch {
		case w.isCutOff(action.index):
			w.Refuse(action)
		case w.isHeld(action.index):
			// Whatever else is wrong with the event can wait for its turn.
			return Action{Kind: Park, Item: action.Item, index: action.index}, true
		default:
			return action, true
		}
	}
	return Action{}, false
}

// Resolve settles an action's event. If the caller has parked it, it must store it along with any later checkpoint.
func (w *Window) Resolve(action Action) {
	w.endAction(action)
	w.settle(action.index)
	w.admit()
}

// Refuse closes the window at an action's event. Events that were read before it are still sent, but no later one is.
// It is not for an event from the store.
func (w *Window) Refuse(action Action) {
	w.endAction(action)
	w.cutoff = min(w.cutoff, action.index)
}

func (w *Window) endAction(action Action) {
	key := action.Item.Aggregate
	w.unresolvedBytes -= w.at(action.index).footprint
	w.unresolved[key]--
	if w.unresolved[key] == 0 {
		delete(w.unresolved, key)
	}
}

func (w *Window) isCutOff(index uint64) bool { return index >= w.cutoff && !isParked(index) }

func (w *Window) isHeld(index uint64) bool {
	e := w.at(index)
	switch {
	case len(w.holds.aggregates) == 0 || e.notHeldAt == w.holds.version+1:
		return false
	case isParked(index):
		return w.holds.Blocks(e.event, w.parkedUnder[index])
	case w.holds.Blocks(e.event, ""):
		return true
	}
	e.notHeldAt = w.holds.version + 1
	return false
}

// reject queues an action for a released event: Reject if there is a reason, and otherwise Park.
func (w *Window) reject(index uint64, reason error) {
	if reason == nil {
		w.queueAction(index, Action{Kind: Park})
	} else {
		w.queueAction(index, Action{Kind: Reject, Reason: reason})
	}
}

func (w *Window) queueAction(index uint64, action Action) {
	if w.isCutOff(index) {
		return
	}
	e := w.at(index)
	action.index = index
	action.Follows = w.unresolved[e.aggregate] > 0
	action.Item = Item{Event: e.event, Aggregate: e.aggregate, Lane: e.lane.key, Refusal: w.refusals[index], ParkedUnder: w.parkedUnder[index]}
	w.actions = append(w.actions, action)
	w.unresolved[e.aggregate]++
	w.unresolvedBytes += e.footprint
}
