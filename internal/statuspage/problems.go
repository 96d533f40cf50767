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
	maxLag            = 60       // seconds
	minWALHeadroom    = 1 << 30  // bytes
	maxWALRetained    = 10 << 30 // bytes
	minStreamTimeLeft = 6 * 3600 // seconds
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

// adviser describes problems and their commands. It never copies a command from a route's reason, which can hold an event's text.
type adviser struct {
	program      string
	placeholders []placeholder
}

// placeholder is a word in a command that stands for a value that the page cannot show.
type placeholder struct {
	Name  string `json:"name"`
	Means string `json:"means"`
}

func newAdviser(configPath string) adviser {
	quoted, fit := shellWord(configPath)
	switch {
	case configPath == "relay.yaml":
		return adviser{program: "relay"}
	case fit:
		return adviser{program: "relay -c " + quoted}
	}
	return adviser{"relay -c CONFIG_FILE", []placeholder{{"CONFIG_FILE", "the path of a file that holds this instance's config"}}}
}

// adviserFor has placeholders for --source and --sink, whose values hold secrets.
func adviserFor(seen Observation) adviser {
	if seen.Shorthand {
		sinks := "this instance's --sink URL, exactly as it was given"
		if len(seen.Routes) > 1 {
			sinks = "this instance's --sink URLs, one in each place, exactly as they were given"
		}
		return adviser{
			"relay --source SOURCE_URL" + strings.Repeat(" --sink SINK_URL", len(seen.Routes)),
			[]placeholder{{"SOURCE_URL", "this instance's --source URL, which may hold a password"}, {"SINK_URL", sinks}},
		}
	}
	return newAdviser(seen.ConfigPath)
}

func (a adviser) run(arguments, does string) command {
	return command{a.program + " " + arguments, does}
}

// runOn returns a command that ends with an untrusted text, or no command if the text cannot be quoted safely.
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

// shellWord quotes a text for pasting into a shell. It reports false if the text has unprintable characters, or if shells disagree on it.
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

// onRoute lists a route's problems, the critical ones first.
func (a adviser) onRoute(stats routestats.Stats) []problem {
	found := a.onDelivery(stats)
	if stats.Conflict != "" {
		found = append(found, problem{"conflict", warning, "Two configs disagree on this route",
			"Another instance has a route of this name with another source, destination, filter or format. Only the leader's applies. " +
				"Unless a deploy is under way, stop the wrong instance, or give one of the sinks another name.",
			[]command{a.run("status "+stats.Route, "Names the other instance, and what differs.")}})
	}
	if stats.Parked.Events > 0 {
		found = append(found, a.onParked(stats))
	}
	found = append(found, a.onSource(stats)...)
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
func (a adviser) onDelivery(stats routestats.Stats) []problem {
	doctor := a.run("doctor", "Tests each connection, right and setting.")
	switch {
	case errors.Is(stats.Halt, relay.ErrGap):
		resets := []command{a.run("checkpoint reset "+stats.Route+" --to earliest", "Sends all that the source still has.")}
		if !stats.Consumes {
			resets = append(resets, a.run("checkpoint reset "+stats.Route+" --to latest", "Skips all that is pending."))
		}
		return []problem{{"gap", critical, "Halted at a gap in history",
			"Events may be missing, so relay will not go on by itself. " +
				"Find out what happened to the source, then accept the gap by adding --yes to a reset.",
			resets}}
	case stats.State == routestats.Halted && relay.ResultOf(stats.Halt).Outcome == relay.Rejected:
		return []problem{{"halted", critical, "Halted on a rejected event",
			"Nothing is lost. Do what the reason says, and the route goes on by itself.",
			[]command{
				a.run("parked list "+stats.Route, "Shows what is parked already."),
				a.run("check", "Validates the config once you have changed a limit or on_reject."),
			}}}
	case stats.State == routestats.Halted:
		return []problem{{"halted", critical, "Halted on a setting or a missing permission",
			"Nothing is lost. The route goes on by itself once the cause is cleared.", []command{doctor}}}
	case stats.State == routestats.Paused, stats.State == routestats.Standby && stats.Breaker != resilience.Closed:
		return []problem{{"paused", warning, "Paused by an operator",
			"The source keeps the events meanwhile.", []command{a.run("resume "+stats.Route, "Delivers again, on every instance.")}}}
	case stats.State == routestats.Reconnecting:
		return []problem{{"reconnecting", critical, "Cannot reach its source or sink",
			"Nothing is lost. relay keeps trying, and goes on from its checkpoint.", []command{doctor}}}
	case stats.State != routestats.Running:
		return nil
	case stats.Breaker != resilience.Closed:
		return []problem{{"breaker_open", critical, "The sink is failing",
			"Nothing is lost. The breaker lets one probe through at a time, and closes when one succeeds.",
			[]command{doctor, a.run("pause "+stats.Route, "Stops the probes while you work on the sink.")}}}
	case stats.Reason != "":
		return []problem{{"retrying", warning, "Some calls are failing", "Nothing is lost. They are retried with backoff.", []command{doctor}}}
	case stats.Lag > maxLag:
		return []problem{{"lagging", warning, "More than a minute behind", bottleneck(stats.Bulkhead),
			[]command{a.run("status "+stats.Route+" --watch", "Shows whether it is catching up.")}}}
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

func (a adviser) onParked(stats routestats.Stats) problem {
	commands := []command{
		a.run("parked list "+stats.Route, "Lists every parked aggregate."),
		a.run("parked retry "+stats.Route, "Tries them again now, in order."),
	}
	if len(stats.Parked.Oldest) > 0 {
		skip := a.runOn("parked skip "+stats.Route, stats.Parked.Oldest[0].ID, "Drops the oldest for good, and releases those behind it.")
		commands = append(commands, skip...)
	}
	return problem{"parked", warning, counted(stats.Parked.Events, "event") + " parked",
		"A rejected event holds back only its own aggregate. Fix the cause and retry, or skip it.", commands}
}

func (a adviser) onSource(stats routestats.Stats) (problems []problem) {
	below := func(name string, limit float64) bool {
		value, reported := stats.Gauges[name]
		return reported && value < limit
	}
	inspect := []command{
		a.run("status "+stats.Route+" --watch", "Shows whether the route is catching up."),
		a.run("doctor", "Checks the source's limits."),
	}
	retained := stats.Gauges["relay_wal_retained_bytes"]
	// A small cap is no problem while the slot uses little of it.
	if below("relay_wal_headroom_bytes", min(minWALHeadroom, retained)) {
		problems = append(problems, problem{"wal_headroom", critical, "The slot is about to be lost",
			"Past max_slot_wal_keep_size, Postgres drops WAL that this route has not delivered. Raise it, or get the route moving.", inspect})
	} else if retained > maxWALRetained {
		problems = append(problems, problem{"wal_retained", warning, "The slot holds over 10 GiB of WAL",
			"It fills the database's disk until the route catches up.", inspect})
	}
	if tables := int(stats.Gauges["relay_wal_blocked_tables"]); tables > 0 {
		problems = append(problems, problem{"writes_blocked", critical, "Updates and deletes fail on " + counted(tables, "table"),
			"The route's publication has a table whose replica identity Postgres cannot send, " +
				"so Postgres fails the application's updates and deletes on it.",
			[]command{a.run("doctor", "Names each table, and how to repair it.")}})
	}
	if below("relay_stream_time_left_seconds", minStreamTimeLeft) {
		problems = append(problems, problem{"stream_expiring", critical, "Undelivered records will soon expire",
			"The stream drops them within six hours, which would be a gap. Get the route moving.", inspect})
	}
	if stats.Gauges["relay_stream_no_event_found"] > 0 {
		problems = append(problems, problem{"no_events", warning, "The table has new items, but no events",
			"The route has ignored every item so far. Check that the source's capture fits what the application writes.",
			[]command{a.run("doctor", "Says what the route takes for an event.")}})
	}
	return problems
}

func (a adviser) onPins(route string, held map[string]float64) (problems []problem) {
	for _, name := range slices.Sorted(maps.Keys(held)) {
		if held[name] > maxWALRetained {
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
