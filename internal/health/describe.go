package health

import "time"

// Describe says what a route's problem means, and what to do about it.
func (a Adviser) Describe(route string, p Problem) Advice {
	d := description{Adviser: a, Problem: p, route: route}
	if !d.ofState() && !d.ofDelivery() && !d.ofEvents() && !d.ofSource() {
		d.set("The leader reports the problem "+p.Kind, "The leader runs a later release of relay, whose status page has the details.",
			"see the leader's status page", d.doctor())
	}
	advice := d.advice
	advice.Kind, advice.Severity, advice.Count, advice.Reason = p.Kind, p.Severity, p.Count, p.Reason
	advice.Since, advice.Until = p.Since.UTC(), p.Until.UTC()
	return advice
}

// description is an Advice in the making. Each of its "of" methods reports whether the problem's kind is one of its own.
type description struct {
	Adviser
	Problem
	route  string
	advice Advice
}

func (d *description) set(title, advice, next string, commands ...Command) {
	d.advice = Advice{Title: title, Advice: advice, next: next, Commands: commands}
}

func (d *description) doctor() Command {
	return d.run("doctor", "Tests each connection, right and setting.")
}

func (d *description) watch() Command {
	return d.run("status "+d.route+" --watch", "Shows whether the route is catching up.")
}

func (d *description) endWait() Command {
	return d.run("resume "+d.route, "Ends the wait, and calls the sink again now.")
}

// quoted is a command for the one-line form.
func (d *description) quoted(subcommand string) string {
	return "`relay " + subcommand + " " + d.route + "`"
}

// kept says what becomes of the events that wait.
func (d *description) kept() string {
	return pick(d.Expiring, "Events that expire meanwhile go to the dead-letter target, and never reach the sink. ", "Nothing is lost. ")
}

func (d *description) until() string { return d.Until.UTC().Format(time.RFC3339) }

func (d *description) ofState() bool {
	switch d.Kind {
	case Gap:
		resets := []Command{d.run("checkpoint reset "+d.route+" --to earliest", "Sends all that the source still has.")}
		if d.Cause != causeConsumes {
			resets = append(resets, d.run("checkpoint reset "+d.route+" --to latest", "Skips all that is pending."))
		}
		d.set("Halted at a gap in history", "Events may be missing, so relay will not go on by itself. "+
			"Find out what happened to the source, then accept the gap by adding --yes to a reset.", "", resets...)
	case Halted:
		if d.Cause == causeRejected {
			d.set("Halted on a rejected event", d.kept()+"Do what the reason says, and the route goes on by itself.", "",
				d.run("parked list "+d.route, "Shows what is parked already."),
				d.run("check", "Validates the config once you have changed a limit or on_reject."))
		} else {
			d.set("Halted on a setting or a missing permission", d.kept()+"The route goes on by itself once the cause is cleared.", "", d.doctor())
		}
	case Stopped:
		d.set("No instance is running it", "The source keeps the events meanwhile.", "start one with `relay run`",
			d.run("run", "Starts an instance."))
	case Starting:
		d.set("The route has not finished starting", "It is waiting for its stored state, its source or its sink.",
			"if this lasts, look for a lock or a service that does not answer", d.doctor())
	case Reconnecting:
		d.set("Cannot reach its source or sink", d.kept()+"relay keeps trying, and goes on from its checkpoint.", "", d.doctor())
	case StateUnreadable:
		d.set("The route's stored state cannot be read", "relay cannot tell from here whether any instance is delivering.", "", d.doctor())
	case StateUnstored:
		d.set("The checkpoint is not being stored",
			"A crash now would send events again. The route stops sending when its lease runs out.",
			"look for a lock on the table relay.routes, or a state store that is slow or full", d.doctor())
	case Paused:
		d.set("Paused by an operator", "The source keeps the events meanwhile.", "run "+d.quoted("resume"),
			d.run("resume "+d.route, "Delivers again, on every instance."))
	case Conflict:
		d.set("Two configs disagree on this route",
			"Another instance has a route of this name with another source, destination, filter or format. Only the leader's applies. "+
				"Unless a deploy is under way, stop the wrong instance, or give one of the sinks another name.", "",
			d.run("status "+d.route, "Names the other instance, and what differs."))
	default:
		return false
	}
	return true
}

func (d *description) ofDelivery() bool {
	const fixSink = "fix the sink, and the route goes on by itself"
	asked := d.Cause == causeRetryAfter
	endWait := "to end the wait, run " + d.quoted("resume")
	switch {
	case d.Kind == Throttled && asked:
		d.set("Nothing is being delivered until "+d.until()+", as the sink asked with Retry-After",
			d.kept()+"relay calls the sink again at that time. If the sink is ready sooner, end the wait.", endWait, d.endWait())
	case d.Kind == Throttled:
		d.set("Nothing is being delivered, because the sink throttles every call",
			d.kept()+"relay keeps trying with backoff, until the sink takes a call. Raise the sink's quota or capacity.",
			"raise the sink's quota, and run "+d.quoted("resume")+" to try again at once", d.endWait(), d.doctor())
	case d.Kind == BreakerOpen:
		d.set("The sink is failing", d.kept()+"The breaker lets one probe through at a time, and closes when one succeeds.", fixSink,
			d.doctor(), d.run("pause "+d.route, "Stops the probes while you work on the sink."))
	case d.Kind == DestinationFailing && asked:
		d.set("Nothing is being delivered to "+d.destinations()+" until "+d.until()+", as asked with Retry-After",
			d.kept()+"The sink's other destinations go on.", endWait, d.endWait())
	case d.Kind == DestinationFailing:
		d.set("Nothing is being delivered to "+d.destinations(), d.kept()+"The sink's other destinations go on, and relay keeps trying.",
			"fix the destination, and its events go on by themselves", d.doctor())
	case d.Kind == TargetFailing:
		d.set("The dead-letter target "+d.Subject+" is failing",
			"Rejected and expired events wait for the target, and their aggregates wait behind them. relay keeps trying.",
			"fix the target, and the events go on by themselves", d.doctor())
	case d.Kind == Stalled && d.Reason != "":
		d.set("Nothing is being delivered", d.kept()+"Calls to the sink fail, and relay keeps trying with backoff.", fixSink, d.doctor())
	case d.Kind == Stalled:
		d.set("Nothing is being delivered", d.kept()+"Events are pending, and no call has failed yet.",
			"look for a sink that does not answer, or an instance that is frozen", d.doctor(), d.watch())
	case d.Kind == Retrying && asked:
		d.set("Some events wait until "+d.until()+", as the sink asked with Retry-After", d.kept()+"Other events go on.", endWait, d.endWait())
	case d.Kind == Retrying:
		d.set("Some calls are failing", d.kept()+"They are retried with backoff.", "if this lasts, fix what the sink reports", d.doctor())
	case d.Kind == Lagging:
		d.set("More than a minute behind", bottlenecks[d.Cause], "see whether it catches up with `relay status "+d.route+" --watch`", d.watch())
	default:
		return false
	}
	return true
}

func (d *description) destinations() string {
	return pick(d.Subject == "", "some of the sink's destinations", d.Subject)
}

var bottlenecks = map[string]string{
	causeSlowed: "The sink has throttled or timed out, so relay has slowed down. Give the sink more capacity.",
	causeCalls:  "Every call is in use. Raise the sink's limits.in_flight if it can take more.",
	causeRate:   "See whether the rate is at the sink's limits.rate, and raise that if the sink can take more.",
	"":          "Look for a hot aggregate, which gets one call at a time, or a backlog that is being cleared.",
}

// resend says how the sink can get the events that went to the dead-letter target. A source that consumes its rows cannot replay.
func (d *description) resend() string {
	const fromTarget = "send them again from the target"
	if d.Cause == causeConsumes {
		return fromTarget
	}
	return fromTarget + ", or run `relay replay " + d.route + " --from earliest --aggregate ID` with an aggregate's id, " +
		"which resends all of that aggregate's events that the source still has, including delivered ones"
}

func (d *description) ofEvents() bool {
	events := counted(d.Count, "event")
	listDeferred := d.run("parked list --deferred "+d.route, "Lists the deferred events, and what each waits for.")
	switch d.Kind {
	case Parked:
		commands := []Command{
			d.run("parked list "+d.route, "Lists every parked aggregate."),
			d.run("parked retry "+d.route, "Tries them again now, in order."),
		}
		commands = append(commands, d.runOn("parked skip "+d.route, d.Subject, "Drops the oldest for good, and releases those behind it.")...)
		d.set(events+" parked", "A rejected event holds back only its own aggregate. Fix the cause and retry, or skip it.",
			"see "+d.quoted("parked list")+", then fix the cause and run "+d.quoted("parked retry")+", or skip the event", commands...)
	case Deferred:
		d.set(events+" deferred",
			d.kept()+"They wait in the state store so that other events can go on, and are sent in order once their destination answers.",
			"see "+d.quoted("parked list --deferred")+", and fix what they wait for", listDeferred)
	case DeferredFull:
		const raise = "raise parked.max_deferred_bytes or parked.max_aggregates"
		d.set("Reading has stopped, because the deferred events have reached their limit",
			d.kept()+"The source keeps the later events. Fix what the deferred events wait for, or "+raise+".",
			"see "+d.quoted("parked list --deferred")+", and fix what they wait for, or "+raise, listDeferred)
	case DeadLetters:
		d.set(counted(d.Count, "rejected event")+" went to the dead-letter target "+d.Subject,
			"The sink did not get them, and later events of their aggregates went on. Each has the header dead_letter_reason. "+
				"Fix the cause, then "+d.resend()+".",
			"fix the cause, then "+d.resend(), d.doctor())
	case Expired:
		d.set(events+" expired and went to the dead-letter target "+d.Subject,
			"The sink did not get them before their ttl or expires_at. If it still needs them, "+d.resend()+".",
			"fix what delays the route, or raise the ttl", d.watch())
	case Late:
		d.set(events+" expired and still went to the sink",
			"The route has no dead-letter target, or they expired during a call.", "fix what delays the route, or raise the ttl", d.watch())
	default:
		return false
	}
	return true
}

func (d *description) ofSource() bool {
	const getMoving = "fix what delays the route"
	inspect := []Command{d.watch(), d.run("doctor", "Checks the source's limits.")}
	switch d.Kind {
	case SourceSilent:
		d.set("The source is not answering", "relay cannot read new events, and cannot tell how many are waiting. "+
			"Look for a lock on the table, such as a migration takes, or a service that is overloaded or out of reach.",
			"look for a lock on the table, or a service that is overloaded or out of reach", d.doctor())
	case WALHeadroom:
		d.set("The slot is about to be lost",
			"Past max_slot_wal_keep_size, Postgres drops WAL that this route has not delivered. Raise it, or get the route moving.",
			"raise max_slot_wal_keep_size, or "+getMoving, inspect...)
	case WALRetained:
		d.set("The slot holds over 10 GiB of WAL", "It fills the database's disk until the route catches up.", getMoving, inspect...)
	case WritesBlocked:
		d.set("Updates and deletes fail on "+counted(d.Count, "table"),
			"The route's publication has a table whose replica identity Postgres cannot send, "+
				"so Postgres fails the application's updates and deletes on it.",
			"repair each table as the check replica_identity of `relay doctor` says", d.run("doctor", "Names each table, and how to repair it."))
	case StreamExpiring:
		d.set("Undelivered records will soon expire", "The stream drops them within six hours, which would be a gap. Get the route moving.",
			getMoving, inspect...)
	case NoEvents:
		d.set("The table has new items, but no events",
			"The route has ignored every item so far. Check that the source's capture fits what the application writes.",
			"check that the source's capture fits what the application writes", d.run("doctor", "Says what the route takes for an event."))
	case PinRetained:
		commands := []Command{d.run("checkpoint list "+d.route, "Shows each one's cost and expiry.")}
		d.set("The saved checkpoint "+d.Subject+" holds over 10 GiB of WAL", "It fills the database's disk until it expires or is dropped.",
			"see "+d.quoted("checkpoint list")+", and drop it unless you need it",
			append(commands, d.runOn("checkpoint drop "+d.route, d.Subject, "Frees the WAL, and gives up replaying from there.")...)...)
	default:
		return false
	}
	return true
}
