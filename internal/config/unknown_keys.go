package config

import (
	"fmt"
	"slices"
	"strings"
)

// foreignKey says where relay takes a setting that other tools know under other names.
type foreignKey struct {
	// names are the other tools' names, as squash gives them, with spaces between them.
	names string
	// key is the dotted key that has the setting. The advice applies only where that key is valid.
	key string
	// onlyType, if set, begins the types to which the advice applies.
	onlyType string
	// advice defaults to naming the key.
	advice string
}

const (
	passwordNames = "password pass passwd pwd "
	userNames     = "user username "
	hostNames     = "host hostname hosts port server servers address addr "
	urlNames      = "dsn uri url urls connection connectionstring connectionurl connstring conninfo databaseurl dburl jdbcurl endpoint "
	awsLoginNames = "accesskey accesskeyid secretkey secretaccesskey sessiontoken " +
		"awsaccesskeyid awssecretaccesskey awssessiontoken credentials profile awsprofile"
)

// foreignKeys are tried in order.
var foreignKeys = []foreignKey{
	{passwordNames + "databasepassword dbpassword", "url", "postgres",
		"put the password in url, as in postgres://USER:${file:PATH}@HOST/DATABASE, which reads it from a file"},
	{userNames + hostNames + "database dbname db databasehostname databaseport databaseuser databasedbname", "url", "postgres",
		"put it in url, as in postgres://USER@HOST:5432/DATABASE"},
	{"ssl tls sslmode sslrootcert sslcert sslkey cafile passfile applicationname connecttimeout", "url", "postgres",
		"give it as a libpq parameter in url, as in postgres://HOST/DATABASE?sslmode=verify-full&sslrootcert=PATH"},
	{"schema", "table", "postgres", "write the schema with the table, as in `table: billing.outbox`"},
	{"slot slotname publication publicationname", "take_over", "",
		"relay creates and names a slot and a publication for each route; " +
			"remove the key, or to continue from Debezium's slot, name that in take_over"},
	{"tableincludelist tablewhitelist", "tables", "", ""},
	{"columnincludelist", "include_columns", "", ""},
	{"columnexcludelist", "exclude_columns", "", ""},
	{passwordNames + "saslplainpassword sasljaasconfig", "sasl.password", "",
		"write the login as `sasl: {mechanism: scram-sha-512, username: USER, password: ${file:PATH}}`, " +
			"which reads the password from a file"},
	{userNames + "saslplainusername", "sasl.username", "", ""},
	{passwordNames, "password", "", "write `password: ${file:PATH}` to read it from a file, or `password: ${NAME}` to read it from a variable"},
	{userNames, "username", "", ""},
	{passwordNames + userNames, "url", "",
		"put the login in url, as in SCHEME://USER:${file:PATH}@HOST, which reads the password from a file"},
	{"token bearertoken apikey auth headers", "authorization", "",
		"write `authorization: Bearer ${file:PATH}`, which reads the token from a file, and name any other header in authorization_header"},
	{"token", "url", "nats", "put the token in url, as in nats://${file:PATH}@HOST, which reads it from a file"},
	{"creds credsfile credentials", "credentials_file", "", ""},
	{hostNames + urlNames + "bootstrap bootstrapserver bootstrapservers seedbrokers metadatabrokerlist", "brokers", "",
		"list the servers in brokers, as in `brokers: [HOST:9092]`"},
	{hostNames + urlNames, "url", "", ""},
	{"url", "queue_url", "", ""},
	{"endpointurl", "endpoint", "", ""},
	{"securityprotocol", "tls", "kafka",
		"write `tls: true` for SSL, and add a sasl section for SASL"},
	{"ssl usetls usessl", "tls", "", ""},
	{"sslcalocation sslcafile cacert", "tls.ca_file", "", ""},
	{"ca cacert rootca", "ca_file", "", ""},
	{"cert certificate clientcert", "cert_file", "", ""},
	{"clientkey privatekey", "key_file", "", ""},
	{"insecure insecureskipverify skipverify verify", "ca_file", "",
		"relay always checks the server's certificate; name its issuer in ca_file, or the name on it in server_name"},
	{"acks enableidempotence idempotent", "type", "kafka", "relay always uses acks=all and an idempotent producer; remove the key"},
	{"compressiontype", "compression", "", ""},
	{awsLoginNames, "role_arn", "", "relay takes AWS credentials from the SDK's default chain; " +
		"set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name a role in role_arn"},
	{"retries maxretries", "max_attempts", "", ""},
	{"dlq deadletterqueue deadlettertopic", "dead_letter", "", ""},
	{"topic", "subject", "", ""},
	{"kind driver", "type", "", ""},
}

// sectionKeys are the keys that a mapping may have.
type sectionKeys struct {
	at  place
	own []string
	// nested are the dotted keys of the sections within.
	nested []string
}

func (s *sectionKeys) add(own key) {
	s.own = append(s.own, own.name)
	if !isSection(own.field.Type) {
		return
	}
	for field := range indirect(own.field.Type).Fields() {
		if inner, _ := yamlTag(field); inner != "" {
			s.nested = append(s.nested, own.name+"."+inner)
		}
	}
}

func (s sectionKeys) has(key string) bool {
	return slices.Contains(s.own, key) || slices.Contains(s.nested, key)
}

// unknownKey records the fault, with the best advice there is. The key that was probably meant is not reported as missing too.
func (d *decoder) unknownKey(section sectionKeys, entry place) {
	if len(d.faults.found) == maxFaults {
		return
	}
	// In {password:hunter2}, all of it is the key.
	name, _, lacksSpace := strings.Cut(entry.key, ":")
	problem := fmt.Sprintf("key %.80q needs a space after its colon", name)
	meant := []string{name}
	if !lacksSpace {
		var advice string
		advice, meant = d.adviseOnKey(section, name)
		problem = fmt.Sprintf("unknown key %.80q; %s", name, advice)
	}
	d.faults.add(d.errorAt(entry.under(section.at), problem), fault{node: entry.node})
	for _, key := range meant {
		d.skipIfAbsent(section.at, key)
	}
}

// adviseOnKey also returns the keys of the section that an unknown name may stand for.
func (d *decoder) adviseOnKey(section sectionKeys, name string) (advice string, meant []string) {
	if advice, key := d.foreignAdvice(section, name); key != "" {
		return advice, []string{key}
	}
	near := nearest(name, section.own)
	if len(near) > 0 {
		return suggest(near, "", nil), near
	}
	if advice, key := d.referenceAdvice(section, name); key != "" {
		return advice, []string{key}
	}
	var forms []string
	for _, key := range section.nested {
		outer, inner := cutLast(key)
		if squash(name) == squash(key) || squash(name) == squash(inner) {
			forms = append(forms, fmt.Sprintf("`%s: {%s: ...}`", outer, inner))
			meant = append(meant, key)
		}
	}
	if meant != nil {
		return "write it as " + strings.Join(forms, " or as "), meant
	}
	for path := section.at.path; path != ""; {
		path, _ = cutLast(path)
		outer, decoded := d.sections[path]
		if decoded && outer.has(name) && isNull(d.descend(outer.at, name).node) {
			d.skipIfAbsent(outer.at, name)
			sibling, _, _ := strings.Cut(strings.TrimPrefix(section.at.path[len(path):], "."), ".")
			return "it belongs beside " + sibling + ", so indent it less", nil
		}
	}
	return listing("keys here", section.own), nil
}

// referenceForms has the reference that replaces a key such as password_file or url_env, by the key's last word.
var referenceForms = map[string]string{"file": "${file:PATH}", "path": "${file:PATH}", "env": "${NAME}"}

// referenceAdvice returns no key unless the name asks for a known key's value from a file or a variable.
func (d *decoder) referenceAdvice(section sectionKeys, name string) (advice, key string) {
	words := splitWords(name)
	if len(words) < 2 || referenceForms[words[len(words)-1]] == "" {
		return "", ""
	}
	stem := strings.Join(words[:len(words)-1], "_")
	advice, key = d.foreignAdvice(section, stem)
	if section.has(stem) {
		key = stem
	} else if strings.Contains(advice, "${") {
		return advice, key
	}
	return fmt.Sprintf("write `%s: %s` instead", key, referenceForms[words[len(words)-1]]), key
}

// foreignAdvice returns no key if it does not know the name.
func (d *decoder) foreignAdvice(section sectionKeys, name string) (advice, key string) {
	for _, foreign := range foreignKeys {
		known := slices.Contains(strings.Fields(foreign.names), squash(name))
		if !known || !section.has(foreign.key) || !strings.HasPrefix(d.word(section.at, "type"), foreign.onlyType) {
			continue
		}
		if foreign.advice == "" {
			return suggest([]string{foreign.key}, "", nil), foreign.key
		}
		return foreign.advice, foreign.key
	}
	return "", ""
}
