package config

import (
	"cmp"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/pgname"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
)

// Fingerprints are stored, so every text that this file hashes must keep its form, and its place in its list.
// A key that a config leaves out adds nothing, so an adapter can give a role to a new key safely.

// fingerprint takes a source and a sink that have been built, so their keys are valid.
func (d *decoder) fingerprint(source, sink instance, filter route.Filter) identity.Fingerprint {
	f := identity.Fingerprint{Source: source.name, Sink: sink.name, Reads: d.reads(source)}
	var account login
	destination := appendList(d.settings(sink, roleDestination), "account", d.awsAccount(sink))
	for _, address := range d.values(sink, roleURL) {
		destination = append(destination, account.cutSecrets(address))
	}
	if sink.keysWith(roleDestination, roleServer, roleURL) == nil {
		destination = d.undeclaredSettings(sink, &account)
	}
	f.Destination = identity.Hash(append(destination, f.Sink)...)
	for _, server := range d.lists(sink, roleServer) {
		f.Servers = append(f.Servers, identity.Hash(withoutLogin(server)))
	}

	for _, address := range d.lists(sink, roleLogin) {
		account.addFromURL(address)
	}
	users := slices.Concat(account.users, d.lists(sink, roleUser))
	tokens := slices.Concat(account.tokens, d.values(sink, roleToken))
	f.Login = identity.LoginCheck(f.Destination, users, tokens)

	defaultFormat := format.RawName
	if sink.isHeaderless() {
		defaultFormat = format.EnvelopeName
	}
	content := []string{cmp.Or(d.word(sink.at, "format"), defaultFormat)}
	content = appendList(content, "aggregate_type", filter.AggregateTypes)
	content = appendList(content, "event_type", filter.EventTypes)
	for _, condition := range filter.Headers {
		content = appendList(content, "header."+condition.Name, condition.Values)
	}
	f.Content = identity.Hash(slices.Concat(content, d.settings(sink, roleContent), d.settings(source, roleContent))...)
	return f
}

// reads leaves out the database, since the fingerprint is stored in it.
func (d *decoder) reads(source instance) string {
	if source.keysWith(roleTable, roleReads) == nil {
		return identity.Hash(d.undeclaredSettings(source, &login{})...)
	}
	capture := cmp.Or(d.word(source.at, "capture"), "outbox")
	tables := d.lists(source, roleTable)
	if capture == "outbox" && len(tables) == 0 {
		tables = []string{"outbox"}
	}
	for i, table := range tables {
		if name, err := pgname.Parse(table); err == nil {
			tables[i] = strings.TrimPrefix(name.Sanitize(), `"public".`)
		}
	}
	return identity.Hash(appendList(append(d.settings(source, roleReads), capture), "tables", tables)...)
}

// awsAccount is for a destination whose name is unique only within an account. The field's `account` tag names the key of
// the role to assume. The result is that role's account, unless the destination is given as an ARN, which has its own.
func (d *decoder) awsAccount(sink instance) []string {
	for _, each := range sink.keysWith(roleDestination) {
		roleKey := each.field.Tag.Get("account")
		if roleKey == "" || strings.HasPrefix(d.word(sink.at, each.name), "arn:") {
			continue
		}
		if parts := strings.Split(d.word(sink.at, roleKey), ":"); len(parts) > 4 {
			return parts[4:5]
		}
	}
	return nil
}

// values lists the values of the keys that have a role and are set.
func (d *decoder) values(from instance, role role) (values []string) {
	for _, each := range from.keysWith(role) {
		if value := d.word(from.at, each.name); value != "" {
			values = append(values, value)
		}
	}
	return values
}

// lists is like values, but reads each key as a list.
func (d *decoder) lists(from instance, role role) (items []string) {
	for _, each := range from.keysWith(role) {
		items = append(items, d.flatten(d.descend(from.at, each.name))...)
	}
	return items
}

// settings is like lists, but returns one text for each key, with the key's name.
func (d *decoder) settings(from instance, role role) (settings []string) {
	for _, each := range from.keysWith(role) {
		settings = appendList(settings, each.name, d.flatten(d.descend(from.at, each.name)))
	}
	return settings
}

// flatten returns the items of a value or a list, or a text for each key of a mapping.
func (d *decoder) flatten(at place) (items []string) {
	switch {
	case isNull(at.node):
	case at.node.Kind == yaml.MappingNode:
		for _, entry := range d.readEntries(at) {
			items = appendList(items, entry.key, d.flatten(entry))
		}
	case at.node.Kind == yaml.SequenceNode:
		for _, item := range d.items(at) {
			items = append(items, d.flatten(item)...)
		}
	default:
		items = splitList(d.readScalar(at))
	}
	return items
}

// appendList adds a key with its values, whose order does not matter.
func appendList(settings []string, key string, values []string) []string {
	if len(values) == 0 {
		return settings
	}
	return append(settings, fmt.Sprintf("%s=%q", key, slices.Sorted(slices.Values(values))))
}

var (
	passwordKey = regexp.MustCompile(`(?i)pass|pwd|secret|private|(^|_)pin$`)
	tokenKey    = regexp.MustCompile(`(?i)token|auth|credential|(api|access)[-_]?key`)
	// passwordSetting matches a secret in a connection string such as "host=db password=x" or "Host=db;AccountKey=x".
	passwordSetting = regexp.MustCompile(`(?i)(^|[\s;])\w*(password|pwd|secret|token|key)\s*=\s*('[^']*'|"[^"]*"|[^\s;]*)`)
)

// undeclaredSettings stands for the destination of a sink, or the table of a source, whose struct declares none.
//
// It takes every key that could matter. If it left one out, relay could take a route to another destination for a renamed
// one, and skip events. One too many only makes relay record a change of destination. It leaves out what looks like a secret.
func (d *decoder) undeclaredSettings(from instance, account *login) (settings []string) {
	var visit func(at place)
	visit = func(at place) {
		switch {
		case isNull(at.node), passwordKey.MatchString(at.key):
		case at.node.Kind == yaml.MappingNode:
			for _, entry := range d.readEntries(at) {
				visit(entry)
			}
		case at.node.Kind == yaml.SequenceNode:
			for _, item := range d.items(at) {
				item.key = at.key
				visit(item)
			}
		default:
			name := strings.TrimPrefix(at.path, from.at.path)
			settings = appendList(settings, name, d.publicItems(at, account))
		}
	}
	isLeaf := func(each key) bool { return !isSection(each.field.Type) || rolesOf(each.field) != nil }
	for _, each := range findKeys(from.keys, isLeaf) {
		isTuning := each.isSize() || indirect(each.field.Type) == durationType
		if !isTuning && each.name != "format" && !each.has(roleSecret, roleToken, roleContent) {
			visit(d.descend(from.at, each.name))
		}
	}
	slices.Sort(settings)
	return settings
}

// publicItems returns a value's items without their secrets, and adds those that name an account to the login.
func (d *decoder) publicItems(at place, account *login) (items []string) {
	value := d.readScalar(at)
	if tokenKey.MatchString(at.key) || maybeSecretParameter.MatchString(at.key) && identity.IsLongToken(value) {
		account.tokens = append(account.tokens, value)
		return nil
	}
	// Any part of a file may be a secret, so the file's name stands for its content.
	if written := d.variables.unmask(at.node.Value); strings.Contains(written, "${file:") {
		value = written
	}
	if value == "" {
		return nil
	}
	account.addFromURL(value)
	return []string{account.cutSecrets(passwordSetting.ReplaceAllString(value, ""))}
}

// login says whose account a sink uses. One webhook URL or NATS subject may lead to another account for each login.
// It has no password, since the user says whose account it is.
type login struct{ users, tokens []string }

// addFromURL takes a URL's user. A user or a password that stands alone is a token.
func (l *login) addFromURL(address string) {
	parsed, err := url.Parse(address)
	if err != nil || parsed.User == nil {
		return
	}
	user := parsed.User.Username()
	password, _ := parsed.User.Password()
	switch {
	case password == "":
		l.tokens = append(l.tokens, user)
	case user == "":
		l.tokens = append(l.tokens, password)
	default:
		l.users = append(l.users, user)
	}
}

// The names of the query parameters that hold a secret. One of the second kind does so only if its value is long.
var (
	secretParameter      = regexp.MustCompile(`(?i)(token|secret|password|signature|api[-_]?key)$|^(sig|auth)$`)
	maybeSecretParameter = regexp.MustCompile(`(?i)key$|^code$`)
)

// cutSecrets returns a URL without its user, its password and its secret query parameters, and adds those parameters to the tokens.
func (l *login) cutSecrets(address string) string {
	base, query, hasQuery := strings.Cut(address, "?")
	if !hasQuery {
		return withoutLogin(address)
	}
	parameters := strings.Split(query, "&")
	for i, parameter := range parameters {
		name, value, _ := strings.Cut(parameter, "=")
		secret := secretParameter.MatchString(name) || maybeSecretParameter.MatchString(name) && identity.IsLongToken(value)
		if secret && value != "" && !strings.Contains(value, "{") {
			parameters[i] = name + "="
			l.tokens = append(l.tokens, value)
		}
	}
	return withoutLogin(base + "?" + strings.Join(parameters, "&"))
}

// withoutLogin drops a URL's user and password, which may change while the destination stays.
func withoutLogin(address string) string {
	parsed, err := url.Parse(address)
	if err != nil || parsed.Host == "" {
		return address[strings.LastIndexByte(address, '@')+1:]
	}
	parsed.User = nil
	return parsed.String()
}

// label shows the first key that has a label role and is set, or else what a source captures. It expands no variable.
func (d *decoder) label(of instance) spec.Label {
	for _, each := range append(of.keysWith(roleLabel, roleShortLabel), key{name: "capture"}) {
		at := d.descend(of.at, each.name)
		if isNull(at.node) {
			continue
		}
		name := d.variables.unmask(at.node.Value)
		if each.has(roleShortLabel) {
			name, _, _ = strings.Cut(name, "?")
			name = name[strings.LastIndexAny(name, "/:")+1:]
			if !strings.Contains(name, "{") {
				name = strings.TrimSuffix(name, "}") // It was the end of a variable's default.
			}
		}
		return spec.Label{Type: of.name, Name: name}
	}
	return spec.Label{Type: of.name}
}
