package health

import (
	"fmt"
	"regexp"
	"strings"
	"time"
	"unicode"
)

// Advice is a problem with what to do about it, as /api/status and `relay status --json` give it.
type Advice struct {
	Kind     string `json:"kind"`
	Severity string `json:"severity"`
	Title    string `json:"title"`
	Advice   string `json:"advice"`
	// Commands has at least one. The first loses nothing.
	Commands []Command `json:"commands"`
	Count    int       `json:"count"`
	Reason   string    `json:"reason"`
	Since    time.Time `json:"since,omitzero"`
	Until    time.Time `json:"until,omitzero"`

	// next is the next step in a few words, with no semicolon. It is empty where the reason ends with a step of its own.
	next string
}

// Command is a command line, and what it does.
type Command struct {
	Run  string `json:"run"`
	Does string `json:"does"`
}

// Line gives a problem on one line, in the form of all relay's advice: "problem; fix".
func Line(route string, p Problem) string {
	advice := Adviser{Program: "relay"}.Describe(route, p)
	line := strings.ToLower(advice.Title[:1]) + advice.Title[1:]
	if deadline, found := strings.CutPrefix(p.Reason, "expired at "); found && p.Kind == Expired {
		p.Reason = "the last one was due by " + deadline // The title already says that they expired.
	}
	if p.Reason != "" {
		line += ": " + strings.ReplaceAll(strings.TrimSpace(p.Reason), "\n", " ")
	}
	if advice.next != "" {
		line += "; " + advice.next
	}
	return line
}

// Delays gives the Line of each problem that can keep a pending event from being delivered. It is empty if there is none.
func Delays(route string, problems []Problem) string {
	var lines []string
	for _, p := range Without(problems, Conflict, Parked, DeadLetters, Expired, Late,
		WALHeadroom, WALRetained, WritesBlocked, StreamExpiring, NoEvents, PinRetained) {
		lines = append(lines, Line(route, p))
	}
	return strings.Join(lines, ". Also, ")
}

// Adviser describes problems and their commands. It never copies a command from a problem's reason, which can hold an event's text.
type Adviser struct {
	// Program begins every command.
	Program      string
	Placeholders []Placeholder
}

// Placeholder is a word in a command that stands for a value that relay cannot show.
type Placeholder struct {
	Name  string `json:"name"`
	Means string `json:"means"`
}

// AdviserForFile takes the empty path for a config that cannot be read again.
func AdviserForFile(configPath string) Adviser {
	quoted, fit := shellWord(configPath)
	switch {
	case configPath == "relay.yaml":
		return Adviser{Program: "relay"}
	case fit:
		return Adviser{Program: "relay -c " + quoted}
	}
	return Adviser{"relay -c CONFIG_FILE", []Placeholder{{"CONFIG_FILE", "the path of a file that holds this instance's config"}}}
}

// AdviserForFlags has placeholders for --source and --sink, whose values hold secrets.
func AdviserForFlags(sinks int) Adviser {
	means := "this instance's --sink URL, exactly as it was given"
	if sinks > 1 {
		means = "this instance's --sink URLs, one in each place, exactly as they were given"
	}
	return Adviser{
		"relay --source SOURCE_URL" + strings.Repeat(" --sink SINK_URL", sinks),
		[]Placeholder{{"SOURCE_URL", "this instance's --source URL, which may hold a password"}, {"SINK_URL", means}},
	}
}

// DescribeAll never returns nil, so that a healthy route has an empty list in JSON.
func (a Adviser) DescribeAll(route string, problems []Problem) []Advice {
	all := make([]Advice, len(problems))
	for i, p := range problems {
		all[i] = a.Describe(route, p)
	}
	return all
}

// OnInstance lists the problems that belong to no single route.
func (a Adviser) OnInstance(configRefused bool, orphanedSlots int) []Advice {
	all := []Advice{}
	if configRefused {
		all = append(all, Advice{
			Kind: "config_refused", Severity: Warning, Title: "The config file was refused",
			Advice:   "An earlier config is in force, and relay would not start on this one.",
			Commands: []Command{a.run("check", "Names the line and the fault.")},
		})
	}
	if orphanedSlots > 0 {
		all = append(all, Advice{
			Kind: "orphaned_slots", Severity: Warning, Title: counted(orphanedSlots, "replication slot") + " with no route", Count: orphanedSlots,
			Advice:   "A slot that nobody reads keeps WAL until the database's disk is full.",
			Commands: []Command{a.run("doctor", "Names each slot, and the command that drops it.")},
		})
	}
	return all
}

func (a Adviser) run(arguments, does string) Command {
	return Command{a.Program + " " + arguments, does}
}

// runOn returns a command that ends with an untrusted text, or no command if the text cannot be quoted safely.
func (a Adviser) runOn(arguments, text, does string) []Command {
	word, fit := shellWord(text)
	if !fit {
		return nil
	}
	if strings.HasPrefix(text, "-") {
		word = "-- " + word
	}
	return []Command{a.run(arguments+" "+word, does)}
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

func counted(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}
