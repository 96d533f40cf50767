package pgdb

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgservicefile"
)

// parameters are all that a connection string says.
type parameters struct {
	// values are by libpq's names.
	values map[string]string
	// settings are for the server, by their names in lower case.
	settings   map[string]string
	searchPath searchPath
}

// readParameters completes a connection string from the service file and the environment, as libpq does.
func readParameters(text string) (*parameters, error) {
	pairs, err := splitString(text)
	if err != nil {
		return nil, err
	}
	p, err := newParameters(pairs)
	if err != nil {
		return nil, err
	}
	if database := p.values["dbname"]; !p.namesServer() && p.values["service"] == "" && strings.ContainsAny(database, ":/=;") {
		return nil, errNoHost
	}
	if err := p.addService(); err != nil {
		return nil, err
	}
	if err := p.addEnvironment(); err != nil {
		return nil, err
	}
	return p, p.checkProtections()
}

func newParameters(pairs []pair) (*parameters, error) {
	p := &parameters{values: map[string]string{}, settings: map[string]string{}}
	var problems []string
	for _, pair := range pairs {
		if err := p.add(pair); err != nil && !slices.Contains(problems, err.Error()) {
			problems = append(problems, err.Error())
		}
	}
	if problems != nil {
		return nil, errors.New(strings.Join(problems, ". Also, "))
	}
	return p, nil
}

func (p *parameters) namesServer() bool { return p.values["host"] != "" || p.values["hostaddr"] != "" }

func (p *parameters) add(given pair) error {
	key := fold(given.key)
	lower := strings.ToLower(given.key)
	value := given.value
	switch name := libpqName(key); {
	case name == "requiressl" && value == "1":
		return p.addSSL("true")
	case name != "":
		return p.set(name, value)
	case key == "ssl":
		return p.addSSL(strings.ToLower(value))
	case key == "sslaccept" && value == "strict":
		p.values["sslaccept"] = value
	case key == "sslaccept" && value == "accept_invalid_certs", isNonValidatingFactory(given), slices.Contains(driverOptions, key):
	case key == "schema":
		p.searchPath = searchPath{list: `"` + strings.ReplaceAll(value, `"`, `""`) + `"`}
	case key == "searchpath" || key == "currentschema" || key == "schemasearchpath":
		p.searchPath = searchPath{list: value, exact: lower == "search_path"}
	case slices.Contains(serverSettings, lower) || customSetting.MatchString(lower):
		p.settings[lower] = value
	default:
		return unknownParameter(given)
	}
	return nil
}

// addSSL reads the parameter ssl, which never weakens an sslmode that came before it.
func (p *parameters) addSSL(value string) error {
	switch mode := p.values["sslmode"]; {
	case strings.HasPrefix(mode, "verify"):
		return nil
	case value == "true" || value == "1" || value == "on":
		value = "require"
	case value == "false" || value == "0" || value == "off":
		value = cmp.Or(mode, "disable")
	}
	if p.set("sslmode", value) != nil {
		return errors.New("the parameter ssl has an unknown value; use sslmode=require or sslmode=verify-full")
	}
	return nil
}

// set never quotes the value in its error, since that may hold the rest of a misread string.
func (p *parameters) set(name, value string) error {
	switch described := libpq[name]; {
	case value == "" && name == "host":
		return errors.New("the parameter host is empty; name the server, or the directory of its socket")
	case value == "" && (described.values != nil || described.number || name == "user"):
		return nil
	case value != "" && described.lacking != "":
		return fmt.Errorf("the parameter %s is for %s, which relay does not have; "+
			"remove it, and log in with a password or a client certificate", name, described.lacking)
	case described.number:
		number, err := strconv.ParseInt(strings.TrimSpace(value), 10, 32)
		if err != nil {
			return fmt.Errorf("the parameter %s must be a whole number", name)
		}
		value = strconv.FormatInt(max(number, 0), 10)
	case described.values != nil:
		wanted := cmp.Or(otherValues[name][fold(value)], fold(value))
		i := slices.IndexFunc(described.values, func(known string) bool { return fold(known) == wanted })
		if i < 0 {
			return fmt.Errorf("the parameter %s must be one of %s", name, strings.Join(described.values, ", "))
		}
		value = described.values[i]
	}
	p.values[name] = value
	return nil
}

func unknownParameter(given pair) error {
	var nearest string
	least := min(3, len(given.key)/2+1)
	for _, name := range slices.Concat(slices.Sorted(maps.Keys(libpq)), []string{"database", "schema"}, serverSettings) {
		if distance := editDistance(fold(given.key), fold(name)); distance < least {
			nearest, least = name, distance
		}
	}
	switch {
	case !keyword.MatchString(fold(given.key)) || len(given.key) > 63:
		return errUnreadable
	case nearest != "":
		return fmt.Errorf("the parameter %q is unknown; the nearest is %s", given.key, nearest)
	case given.afterPassword:
		return errors.New("a parameter after the password is unknown; if it is part of the password, quote the password, " +
			"or percent-encode it in a URL; if not, put the password last to see the parameter's name")
	}
	return fmt.Errorf("the parameter %q is unknown; remove it, or use one that docs/reference/connecting.md lists, as in %s?sslmode=verify-full",
		given.key, urlForm)
}

func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}

// addDefaults gives p what it lacks. A default never adds a host or an address to one that p has, since that would lead to another server.
func (p *parameters) addDefaults(defaults *parameters) {
	named := p.namesServer()
	for name, value := range defaults.values {
		if _, has := p.values[name]; !has && (!named || name != "host" && name != "hostaddr") {
			p.values[name] = value
		}
	}
	maps.Copy(defaults.settings, p.settings)
	p.settings = defaults.settings
	p.searchPath = cmp.Or(p.searchPath, defaults.searchPath)
}

func (p *parameters) addService() error {
	name := cmp.Or(p.values["service"], os.Getenv("PGSERVICE"))
	if name == "" {
		delete(p.values, "service")
		return nil
	}
	home, _ := os.UserHomeDir() // Without one, the file is not found.
	paths := []string{cmp.Or(p.values["servicefile"], os.Getenv("PGSERVICEFILE"), filepath.Join(home, ".pg_service.conf"))}
	if directory := os.Getenv("PGSYSCONFDIR"); directory != "" {
		paths = append(paths, filepath.Join(directory, "pg_service.conf"))
	}
	for _, path := range paths {
		file, err := pgservicefile.ReadServicefile(path)
		if err != nil {
			continue
		}
		service, err := file.GetService(name)
		if err != nil {
			continue
		}
		var pairs []pair
		for _, key := range slices.Sorted(maps.Keys(service.Settings)) {
			pairs = append(pairs, pair{key: key, value: service.Settings[key]})
		}
		defaults, err := newParameters(pairs)
		if err != nil {
			return fmt.Errorf("in %s, %w", path, err)
		}
		p.values["service"] = name
		p.values["servicefile"] = path
		p.addDefaults(defaults)
		return nil
	}
	return fmt.Errorf("the service that the parameter service or PGSERVICE names cannot be read from %s; "+
		"add it there, or set PGSERVICEFILE", strings.Join(paths, " or "))
}

func (p *parameters) addEnvironment() error {
	defaults := &parameters{values: map[string]string{}, settings: map[string]string{}}
	for _, name := range slices.Sorted(maps.Keys(libpq)) {
		variable := libpq[name].variable
		if _, has := p.values[name]; !has && os.Getenv(variable) != "" {
			if err := defaults.add(pair{key: name, value: os.Getenv(variable)}); err != nil {
				return fmt.Errorf("%w; it comes from %s", err, variable)
			}
		}
	}
	p.addDefaults(defaults)
	return nil
}

// checkProtections refuses a demand that relay cannot meet.
func (p *parameters) checkProtections() error {
	if p.values["sslaccept"] == "strict" && p.values["sslmode"] != "disable" {
		p.values["sslmode"] = "verify-full"
	}
	if p.values["gssencmode"] == "require" {
		return errors.New("gssencmode=require asks for GSSAPI encryption, which relay does not have; " +
			"remove it or PGGSSENCMODE, and use sslmode=verify-full")
	}
	methods := p.values["require_auth"]
	supported := func(method string) bool { return method != "gss" && method != "sspi" && method != "oauth" }
	if !slices.ContainsFunc(strings.Split(methods, ","), supported) {
		return fmt.Errorf("require_auth=%s allows only logins that relay does not have; allow scram-sha-256", methods)
	}
	if p.values["requirepeer"] != "" && !canCheckPeer {
		return errors.New("the parameter requirepeer works only on Linux; remove it, or connect over TCP with sslmode=verify-full")
	}
	return nil
}

// startupParameters returns what the first message to the server carries. It leaves out what relay sets after connecting,
// since a pooler may refuse that. It moves a search_path from the options to p.searchPath.
func (p *parameters) startupParameters() map[string]string {
	startup := map[string]string{}
	for name, value := range p.settings {
		if !isReplaced(name, value) {
			startup[name] = value
		}
	}
	var options []string
	for _, option := range optionPattern.FindAllStringSubmatch(p.values["options"], -1) {
		name, value, _ := strings.Cut(backslashEscape.ReplaceAllString(option[1]+option[2], "$1"), "=")
		name = strings.ToLower(strings.ReplaceAll(name, "-", "_"))
		switch {
		case name == "search_path" && !p.searchPath.exact:
			p.searchPath.list = value
		case name != "search_path" && !isReplaced(name, value):
			options = append(options, optionWord.FindAllString(option[0], -1)...)
		}
	}
	if options != nil {
		startup["options"] = strings.Join(options, " ")
	}
	startup["application_name"] = cmp.Or(p.values["application_name"], p.values["fallback_application_name"], "relay")
	for _, s := range textSettings {
		startup[s.name] = s.value
	}
	return startup
}

var (
	optionWord = regexp.MustCompile(`(?s:\\.|\S)+`)
	// optionPattern matches "-c name=value", "-cname=value", "--name=value" or any other word. One of its groups has the assignment.
	optionPattern = regexp.MustCompile(`-c\s+(` + optionWord.String() + `)|-[c-](` + optionWord.String() + `)|` + optionWord.String())
)

// isReplaced reports a url's setting that relay does not send. A url may turn default_transaction_read_only off, but not on.
func isReplaced(name, value string) bool {
	if name == "default_transaction_read_only" {
		return !slices.Contains([]string{"off", "false", "no", "0"}, strings.ToLower(value))
	}
	return isSetByRelay(name)
}
