package config

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// foreignKey says where relay takes a setting that other tools know under other names.
type foreignKey struct {
	// names are squashed, and apart by spaces.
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
	awsLoginNames = "accesskey accesskeyid secretkey secretaccesskey sessiontoken awsaccesskeyid awssecretaccesskey awssessiontoken credentials profile awsprofile"
)

// foreignKeys are tried in order.
var foreignKeys = []foreignKey{
	{passwordNames + "databasepassword dbpassword", "url", "postgres", "put the password in url, as in postgres://USER:${file:PATH}@HOST/DATABASE, which reads it from a file"},
	{userNames + hostNames + "database dbname db databasehostname databaseport databaseuser databasedbname", "url", "postgres", "put it in url, as in postgres://USER@HOST:5432/DATABASE"},
	{"ssl tls sslmode sslrootcert sslcert sslkey cafile passfile applicationname connecttimeout", "url", "postgres",
		"give it as a libpq parameter in url, as in postgres://HOST/DATABASE?sslmode=verify-full&sslrootcert=PATH"},
	{"schema", "table", "postgres", "write the schema with the table, as in `table: billing.outbox`"},
	{"slot slotname publication publicationname", "take_over", "", "relay creates and names a slot and a publication for each route; remove the key, or to continue from Debezium's slot, name that in take_over"},
	{"tableincludelist tablewhitelist", "tables", "", ""},
	{"columnincludelist", "include_columns", "", ""},
	{"columnexcludelist", "exclude_columns", "", ""},
	{passwordNames + "saslplainpassword sasljaasconfig", "sasl.password", "", "write the login as `sasl: {mechanism: scram-sha-512, username: USER, password: ${file:PATH}}`, which reads the password from a file"},
	{userNames + "saslplainusername", "sasl.username", "", ""},
	{passwordNames, "password", "", "write `password: ${file:PATH}` to read it from a file, or `password: ${NAME}` to read it from a variable"},
	{userNames, "username", "", ""},
	{passwordNames + userNames, "url", "", "put the login in url, as in SCHEME://USER:${file:PATH}@HOST, which reads the password from a file"},
	{"token bearertoken apikey auth headers", "authorization", "", "write `authorization: Bearer ${file:PATH}`, which reads the token from a file, and name any other header in authorization_header"},
	{"token", "url", "nats", "put the token in url, as in nats://${file:PATH}@HOST, which reads it from a file"},
	{"creds credsfile credentials", "credentials_file", "", ""},
	{hostNames + urlNames + "bootstrap bootstrapserver bootstrapservers seedbrokers metadatabrokerlist", "brokers", "", "list the servers in brokers, as in `brokers: [HOST:9092]`"},
	{hostNames + urlNames, "url", "", ""},
	{"url", "queue_url", "", ""},
	{"endpointurl", "endpoint", "", ""},
	{"securityprotocol", "tls", "kafka", "write `tls: true` for SSL, and add a sasl section for SASL"},
	{"ssl usetls usessl", "tls", "", ""},
	{"sslcalocation sslcafile cacert", "tls.ca_file", "", ""},
	{"ca cacert rootca", "ca_file", "", ""},
	{"cert certificate clientcert", "cert_file", "", ""},
	{"clientkey privatekey", "key_file", "", ""},
	{"insecure insecureskipverify skipverify verify", "ca_file", "", "relay always checks the server's certificate; name its issuer in ca_file, or the name on it in server_name"},
	{"acks enableidempotence idempotent", "type", "kafka", "relay always uses acks=all and an idempotent producer; remove the key"},
	{"compressiontype", "compression", "", ""},
	{awsLoginNames, "role_arn", "", "relay takes AWS credentials from the SDK's default chain; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name a role in role_arn"},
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

func (s *sectionKeys) add(key string, kind reflect.Type) {
	s.own = append(s.own, key)
	if kind.Kind() == reflect.Pointer {
		kind = kind.Elem()
	}
	if kind.Kind() != reflect.Struct {
		return
	}
	for field := range kind.Fields() {
		if inner := field.Tag.Get("yaml"); inner != "" && inner != "-" && inner != ",inline" {
			s.nested = append(s.nested, key+"."+inner)
		}
	}
}

func (s sectionKeys) has(key string) bool {
	return slices.Contains(s.own, key) || slices.Contains(s.nested, key)
}

// unknownKey records the fault, with the best advice there is. The key that was probably meant is not reported as missing too.
func (d *decoder) unknownKey(section sectionKeys, entry place) {
	if len(d.faults.found) == mostFaults {
		return
	}
	// In {password:hunter2}, all of it is the key.
	name, _, joined := strings.Cut(entry.key, ":")
	problem, meant := fmt.Sprintf("key %.80q needs a space after its colon", name), []string{name}
	if !joined {
		var advice string
		advice, meant = d.adviseOnKey(section, name)
		problem = fmt.Sprintf("unknown key %.80q; %s", name, advice)
	}
	d.faults.add(d.errorAt(entry.under(section.at), problem), fault{node: entry.node})
	for _, key := range meant {
		d.skipIfAbsent(section.at, key)
	}
}

func (d *decoder) adviseOnKey(section sectionKeys, name string) (advice string, meant []string) {
	if advice, key := d.foreignAdvice(section, name); key != "" {
		return advice, []string{key}
	}
	if words := splitWords(name); len(words) > 1 {
		stem, last := strings.Join(words[:len(words)-1], "_"), words[len(words)-1]
		if form := map[string]string{"file": "${file:PATH}", "path": "${file:PATH}", "env": "${NAME}"}[last]; form != "" && len(nearest(name, section.own)) == 0 {
			advice, key := d.foreignAdvice(section, stem)
			if section.has(stem) {
				key = stem
			} else if strings.Contains(advice, "${") {
				return advice, []string{key}
			}
			if key != "" {
				return fmt.Sprintf("write `%s: %s` instead", key, form), []string{key}
			}
		}
	}
	if near := nearest(name, section.own); len(near) > 0 {
		return suggest(near, "", nil), near
	}
	for _, key := range section.nested {
		if outer, inner := cutLast(key); squash(name) == squash(key) || squash(name) == squash(inner) {
			advice, meant = advice+fmt.Sprintf(" or as `%s: {%s: ...}`", outer, inner), append(meant, key)
		}
	}
	if meant != nil {
		return "write it" + strings.TrimPrefix(advice, " or"), meant
	}
	for path := section.at.path; path != ""; {
		path, _ = cutLast(path)
		if outer, decoded := d.sections[path]; decoded && outer.has(name) && isNull(d.descend(outer.at, name).node) {
			d.skipIfAbsent(outer.at, name)
			return "it belongs beside " + strings.Split(strings.TrimPrefix(section.at.path[len(path):], "."), ".")[0] + ", so indent it less", nil
		}
	}
	return listing("keys here", section.own), nil
}

// foreignAdvice returns no key if it does not know the name.
func (d *decoder) foreignAdvice(section sectionKeys, name string) (advice, key string) {
	for _, foreign := range foreignKeys {
		if !slices.Contains(strings.Fields(foreign.names), squash(name)) || !section.has(foreign.key) || !strings.HasPrefix(d.word(section.at, "type"), foreign.onlyType) {
			continue
		}
		if foreign.advice == "" {
			return suggest([]string{foreign.key}, "", nil), foreign.key
		}
		return foreign.advice, foreign.key
	}
	return "", ""
}
