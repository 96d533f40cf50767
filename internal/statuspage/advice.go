package statuspage

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
)

// These match the alerts in configs/prometheus/alerts.yml.
const (
	lagToWarnOf       = 60       // seconds
	leastWALHeadroom  = 1 << 30  // bytes
	mostWALRetained   = 10 << 30 // bytes
	leastStreamLeeway = 6 * 3600 // seconds
)

type severity string

// A route with a critical problem is delivering nothing, is about to lose history, or makes the application's writes fail.
const (
	critical severity = "critical"
	warning  severity = "warning"
)

// problem is a bad state, with what to do about it.
type problem struct {
	Kind     string   `json:"kind"`
	Severity severity `json:"severity"`
	Title    string   `json:"title"`
	Advice   string   `json:"advice"`
	// Commands has at least one. The first loses nothing.
	Commands []command `json:"commands"`
}

type command struct {
	Run  string `json:"run"`
	Does string `json:"does"`
}

// adviser words problems. It takes no command from a reason, since an event's text is part of those.
type adviser struct{ program string }

func newAdviser(configPath string) adviser {
	switch quoted, fit := shellWord(configPath); {
	case configPath == "relay.yaml":
		return adviser{"relay"}
	case fit:
		return adviser{"relay -c " + quoted}
	}
	return adviser{"relay -c CONFIG_FILE"}
}

// adviserFor has placeholders for --source and --sink, whose values hold secrets.
func adviserFor(seen Observation) adviser {
	if seen.Shorthand {
		return adviser{"relay --source SOURCE_URL" + strings.Repeat(" --sink SINK_URL", len(seen.Routes))}
	}
	return newAdviser(seen.ConfigPath)
}

func (a adviser) run(arguments, does string) command {
	return command{a.program + " " + arguments, does}
}

// runOn ends a command with a text that anyone may have written. It gives none if that is not fit for a shell.
func (a adviser) runOn(arguments, text, does string) []command {
	word, fit := shellWord(text)
	if !fit {
		return nil
	}
	if strings.HasPrefix(text, "-") {
		word = "-- " + word
	}
	return []command{a.run(arguments+" "+word, does)}
}

var plainWord = regexp.MustCompile(`^[A-Za-z0-9_./:@+,-]+$`)

// shellWord quotes a text for pasting. It is not fit if it would look other than it is, or if shells disagree on it.
func shellWord(text string) (quoted string, fit bool) {
	if plainWord.MatchString(text) {
		return text, true
	}
	unfit := func(r rune) bool { return !unicode.IsPrint(r) || r == '\\' || r == unicode.ReplacementChar }
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'", text != "" && !strings.ContainsFunc(text, unfit)
}

func (a adviser) onInstance(seen Observation) []problem {
	problems := []problem{}
	if seen.ConfigRefused {
		problems = append(problems, problem{"config_refused", warning, "The config file was refused",
			"An earlier config is in force, and relay would not start on this one.",
			[]command{a.run("check", "Names the line and the fault.")}})
	}
	if seen.OrphanedSlots > 0 {
		problems = append(problems, problem{"orphaned_slots", warning, counted(seen.OrphanedSlots, "replication slot") + " with no route",
			"A slot that nobody reads keeps WAL until the database's disk is full.",
			[]command{a.run("doctor", "Names each slot, and the command that drops it.")}})
	}
	return problems
}

// onRoute lists the worst first.
func (a adviser) onRoute(f routestats.Stats) []problem {
	found := a.onDelivery(f)
	if f.Conflict != "" {
		found = append(found, problem{"conflict", warning, "Two configs disagree on this route",
			"Another instance has a route of this name with another source, destination, filter or format. Only the leader's applies. " +
				"Unless a deploy is under way, stop the wrong instance, or give one of the sinks another name.",
			[]command{a.run("status "+f.Route, "Names the other instance, and what differs.")}})
	}
	if f.Parked.Events > 0 {
		found = append(found, a.onParked(f))
	}
	found = append(found, a.onSource(f)...)
	problems := []problem{}
	for _, level := range []severity{critical, warning} {
		for _, each := range found {
			if each.Severity == level {
				problems = append(problems, each)
			}
		}
	}
	return problems
}

// onDelivery gives at most one problem, since each of these explains those below it.
func (a adviser) onDelivery(f routestats.Stats) []problem {
	doctor := a.run("doctor", "Tests each connection, right and setting.")
	switch {
	case errors.Is(f.Halt, relay.ErrGap):
		resets := []command{a.run("checkpoint reset "+f.Route+" --to earliest", "Sends all that the source still has.")}
		if !f.Consumes {
			resets = append(resets, a.run("checkpoint reset "+f.Route+" --to latest", "Skips all that is pending."))
		}
		return []problem{{"gap", critical, "Halted at a gap in history",
			"Events may be missing, so relay will not go on by itself. Find out what happened to the source, then accept the gap by adding --yes to a reset.",
			resets}}
	case f.State == routestats.Halted && relay.ResultOf(f.Halt).Outcome == relay.Rejected:
		return []problem{{"halted", critical, "Halted on a rejected event",
			"Nothing is lost. Do what the reason says, and the route goes on by itself.",
			[]command{a.run("parked list "+f.Route, "Shows what is parked already."), a.run("check", "Validates the config once you have changed a limit or on_reject.")}}}
	case f.State == routestats.Halted:
		return []problem{{"halted", critical, "Halted on a setting or a right",
			"Nothing is lost. The route goes on by itself once the cause is cleared.", []command{doctor}}}
	case f.State == routestats.Paused, f.State == routestats.Standby && f.Breaker != resilience.Closed:
		return []problem{{"paused", warning, "Paused by an operator",
			"The source keeps the events meanwhile.", []command{a.run("resume "+f.Route, "Delivers again, on every instance.")}}}
	case f.State == routestats.Reconnecting:
		return []problem{{"reconnecting", critical, "Cannot reach its source or sink",
			"Nothing is lost. relay keeps trying, and goes on from its checkpoint.", []command{doctor}}}
	case f.State != routestats.Running:
		return nil
	case f.Breaker != resilience.Closed:
		return []problem{{"breaker_open", critical, "The sink is failing",
			"Nothing is lost. The breaker lets one probe through at a time, and closes when one succeeds.",
			[]command{doctor, a.run("pause "+f.Route, "Stops the probes while you work on the sink.")}}}
	case f.Reason != "":
		return []problem{{"retrying", warning, "Some calls are failing", "Nothing is lost. They are retried with backoff.", []command{doctor}}}
	case f.Lag > lagToWarnOf:
		return []problem{{"lagging", warning, "More than a minute behind", bottleneck(f.Bulkhead),
			[]command{a.run("status "+f.Route+" --watch", "Shows whether it is catching up.")}}}
	}
	return nil
}

func bottleneck(b routestats.Bulkhead) string {
	switch {
	case b.InFlightLimit < b.InFlightCeiling:
		return "The sink has throttled or timed out, so relay has slowed down. Give the sink more capacity."
	case b.InFlight >= b.InFlightCeiling:
		return "Every call is in use. Raise the sink's limits.in_flight if it can take more."
	case b.RateLimit > 0:
		return "See whether the rate is at the sink's limits.rate, and raise that if the sink can take more."
	}
	return "Calls are to spare. Look for a hot aggregate, which gets one call at a time, or a backlog that is being cleared."
}

func (a adviser) onParked(f routestats.Stats) problem {
	commands := []command{
		a.run("parked list "+f.Route, "Lists every parked aggregate."),
		a.run("parked retry "+f.Route, "Tries them again now, in order."),
	}
	if len(f.Parked.Oldest) > 0 {
		commands = append(commands, a.runOn("parked skip "+f.Route, f.Parked.Oldest[0].ID, "Drops the oldest for good, and releases those behind it.")...)
	}
	return problem{"parked", warning, counted(f.Parked.Events, "event") + " parked",
		"A rejected event holds back only its own aggregate. Cure the cause and retry, or skip it.", commands}
}

func (a adviser) onSource(f routestats.Stats) (problems []problem) {
	below := func(name string, limit float64) bool {
		value, reported := f.Gauges[name]
		return reported && value < limit
	}
	look := []command{a.run("status "+f.Route+" --watch", "Shows whether the route is catching up."), a.run("doctor", "Checks the source's limits.")}
	retained := f.Gauges["relay_wal_retained_bytes"]
	// A small cap is no problem while the slot uses little of it.
	if below("relay_wal_headroom_bytes", min(leastWALHeadroom, retained)) {
		problems = append(problems, problem{"wal_headroom", critical, "The slot is about to be lost",
			"Past max_slot_wal_keep_size, Postgres drops WAL that this route has not delivered. Raise it, or get the route moving.", look})
	} else if retained > mostWALRetained {
		problems = append(problems, problem{"wal_retained", warning, "The slot holds over 10 GiB of WAL",
			"It fills the database's disk until the route catches up.", look})
	}
	if tables := int(f.Gauges["relay_wal_blocked_tables"]); tables > 0 {
		problems = append(problems, problem{"writes_blocked", critical, "Updates and deletes fail on " + counted(tables, "table"),
			"The route's publication has a table whose replica identity Postgres cannot send, so Postgres fails the application's updates and deletes on it.",
			[]command{a.run("doctor", "Names each table, and how to repair it.")}})
	}
	if below("relay_stream_time_left_seconds", leastStreamLeeway) {
		problems = append(problems, problem{"stream_expiring", critical, "Undelivered records will soon expire",
			"The stream drops them within six hours, which would be a gap. Get the route moving.", look})
	}
	if f.Gauges["relay_stream_no_event_found"] > 0 {
		problems = append(problems, problem{"no_events", warning, "The table has new items, but no events",
			"The route has ignored every item so far. Check that the source's capture fits what the application writes.",
			[]command{a.run("doctor", "Says what the route takes for an event.")}})
	}
	return problems
}

func (a adviser) onPins(route string, held map[string]float64) (problems []problem) {
	for _, name := range slices.Sorted(maps.Keys(held)) {
		if held[name] > mostWALRetained {
			commands := []command{a.run("checkpoint list "+route, "Shows each one's cost and expiry.")}
			problems = append(problems, problem{"pin_retained", warning, "The saved checkpoint " + name + " holds over 10 GiB of WAL",
				"It fills the database's disk until it expires or is dropped.",
				append(commands, a.runOn("checkpoint drop "+route, name, "Frees the WAL, and gives up replaying from there.")...)})
		}
	}
	return problems
}

func counted(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}
