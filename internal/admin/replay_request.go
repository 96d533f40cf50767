package admin

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
)

// ReplayRequest asks for a route's history to be sent again. A request with the same
// Route, From, To, Only and Into as an unfinished replay resumes that replay.
type ReplayRequest struct {
	Route string
	// From and To are points, and both are required. "checkpoint" is the usual To.
	From, To string
	Only     Selection
	// Into names another sink or a target of the route's pipeline to send to.
	Into string
	// Rate is in events a second, and InFlight in calls. Zero means a quarter of a sink's limit, or all of a target's.
	Rate, InFlight int
	Progress       ProgressFunc
}

// Validate returns a UsageError for what is wrong whatever the config is.
func (q ReplayRequest) Validate() error {
	switch {
	case q.From == "":
		return Usagef("--from: give a point, such as earliest, 2h or a saved name")
	case q.Rate < 0:
		return Usagef("--rate: give a number above zero")
	case q.InFlight < 0 || q.InFlight > route.MostInFlight:
		return Usagef("--in-flight: give a number from 1 to %d", route.MostInFlight)
	}
	return nil
}

// command is the same for all requests that ask for the same replay, whatever their limits.
func (q ReplayRequest) command() string {
	text := "relay replay " + q.Route + " --from " + q.From
	if q.To != string(relay.AtCheckpoint) {
		text += " --to " + q.To
	}
	for _, id := range slices.Sorted(slices.Values(q.Only.AggregateIDs)) {
		text += fmt.Sprintf(" --aggregate %q", id)
	}
	for _, eventType := range slices.Sorted(slices.Values(q.Only.EventTypes)) {
		text += fmt.Sprintf(" --event-type %q", eventType)
	}
	if q.Into != "" {
		text += " --into " + q.Into
	}
	return text
}

// commandWithName returns a replay's stored command with the route's present name.
func commandWithName(command, routeName string) string {
	words := strings.SplitN(command, " ", 4)
	if len(words) < 4 {
		return command
	}
	return "relay replay " + routeName + " " + words[3]
}

// replayName hashes the request with keys in place of names, so that a replay can be resumed after a rename.
func replayName(request ReplayRequest, routeKey string, into replayDestination) string {
	request.Route = routeKey
	if request.Into != "" && into.liveKey != "" && into.liveKey != into.name {
		request.Into = path.Base(into.liveKey)
	}
	return fmt.Sprintf("%s%.4x", replayPrefix, sha256.Sum256([]byte(request.command())))
}

// replayDestination is the sink or target that a replay sends to.
type replayDestination struct {
	name     string
	sink     relay.Sink
	noReplay bool
	// source has the events in the shape that the sink's format needs.
	source relay.Source
	filter route.Filter
	tuning route.Tuning
	// liveKey is the key of the route that sends to the same sink. It is empty for a target.
	liveKey string
}

// replayDestinations lists a pipeline's targets, which a replay has to itself, and its sinks, of whose limits it gets a quarter.
func replayDestinations(pipeline spec.Pipeline) []replayDestination {
	var all []replayDestination
	for _, target := range pipeline.Targets {
		all = append(all, replayDestination{
			name: pipeline.Name + "/" + target.Name, sink: target.Sink, noReplay: target.NoReplay, source: target.Source, tuning: target.Tuning,
		})
	}
	for _, live := range pipeline.Routes {
		tuning := live.Tuning
		tuning.InFlight = (tuning.InFlight + 3) / 4
		tuning.Rate = (tuning.Rate + 3) / 4
		all = append(all, replayDestination{
			name: live.Name, sink: live.Sink, noReplay: live.NoReplay, source: live.Source, filter: live.Filter, tuning: tuning, liveKey: live.Key,
		})
	}
	return all
}

func findReplayDestination(pipeline spec.Pipeline, request ReplayRequest) (replayDestination, error) {
	prefix := pipeline.Name + "/"
	wanted := prefix + strings.TrimPrefix(cmp.Or(request.Into, request.Route), prefix)
	var names []string
	for _, into := range replayDestinations(pipeline) {
		if into.name != wanted {
			names = append(names, strings.TrimPrefix(into.name, prefix))
			continue
		}
		if into.noReplay {
			return into, Usagef("%s is marked `replay: false`, so it takes no replay; send --into another sink or target, or remove that key", wanted)
		}
		into.tuning.Rate = cmp.Or(request.Rate, into.tuning.Rate)
		into.tuning.InFlight = cmp.Or(request.InFlight, into.tuning.InFlight)
		into.tuning.Reserved = 1
		into.tuning.Observe = false
		return into, nil
	}
	return replayDestination{}, Usagef("--into: pipeline %s has no sink or target %q; it has %s",
		pipeline.Name, request.Into, strings.Join(names, ", "))
}

// replay is a request that has been checked against the config and the store.
type replay struct {
	request ReplayRequest
	// route is the replayed route, and others are the config's other routes.
	route  *storedRoute
	others []otherRoute
	into   replayDestination
	source *replaySource
	// resumed is set if an earlier run of the same request has not finished. pin is then that run's, and otherwise has only a Name.
	resumed bool
	pin     Pin
	// span has the events of a replay that is not resumed.
	span relay.Range
	// pause is what the replay needs of its route.
	pause RequiredPause
}

// prepareReplay decides which events a replay has, for its preview and its run alike. It changes nothing.
func (c *Client) prepareReplay(ctx context.Context, request ReplayRequest) (*replay, error) {
	if err := request.Validate(); err != nil {
		return nil, err
	}
	r, pipeline, err := c.findRoute(ctx, request.Route)
	if err != nil {
		return nil, err
	}
	into, err := findReplayDestination(pipeline, request)
	if err != nil {
		return nil, err
	}
	r.config.Source = into.source
	if err := r.load(ctx); err != nil {
		return nil, err
	}
	history, err := r.history()
	if err != nil {
		return nil, err
	}
	keeps := func(event *relay.Event) bool {
		return request.Only.keeps(event) && into.filter.Keeps(event) && r.config.Filter.Keeps(event)
	}
	p := &replay{
		request: request,
		route:   r,
		others:  c.otherRoutes(pipeline, r.config),
		into:    into,
		source:  &replaySource{history: history, live: into.source, keeps: keeps},
		pin:     Pin{Name: replayName(request, r.config.Key, into)},
	}
	if pin, found := r.findPin(p.pin.Name); found && pin.position != "" {
		p.pin = pin
		p.resumed = true
	} else if p.span, err = r.planReplay(ctx, request); err != nil {
		return nil, err
	}
	p.pause, err = p.checkCompaction(ctx)
	return p, err
}

func (r *storedRoute) planReplay(ctx context.Context, request ReplayRequest) (relay.Range, error) {
	from, fromErr := r.parsePoint("--from", request.From)
	to, toErr := r.parsePoint("--to", request.To)
	if err := cmp.Or(fromErr, toErr); err != nil {
		return relay.Range{}, err
	}
	if !from.Time.IsZero() && !to.Time.IsZero() && to.Time.Before(from.Time) {
		return relay.Range{}, Usagef("--to is before --from; swap them")
	}
	span, err := r.planRange(ctx, from, to)
	if span.Overlong {
		r.log.Warn("the WAL cannot tell which rows lie before the last point, so later ones are included, even if the route has not sent them yet")
	}
	return span, err
}
