package pgdb

import (
	_ "embed"
	"maps"
	"regexp"
	"strings"
)

// parameter describes one of libpq's connection parameters.
type parameter struct {
	// variable is the environment variable that gives its default.
	variable string
	// pgx is set if pgx applies the parameter.
	pgx bool
	// values lists what it takes, if that is a fixed set.
	values []string
	number bool
	// lacking names the feature that the parameter needs and relay does not have.
	lacking string
}

var (
	zeroOrOne   = []string{"0", "1"}
	tlsVersions = []string{"TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"}
)

// libpq has every parameter of Postgres 18's libpq, and also servicefile and krbspn, which pgx knows.
var libpq = map[string]parameter{
	"host":     {variable: "PGHOST", pgx: true},
	"hostaddr": {variable: "PGHOSTADDR"},
	"port":     {variable: "PGPORT", pgx: true},
	"dbname":   {variable: "PGDATABASE", pgx: true},
	"user":     {variable: "PGUSER", pgx: true},
	"password": {variable: "PGPASSWORD", pgx: true},
	"passfile": {variable: "PGPASSFILE", pgx: true},

	"service":     {variable: "PGSERVICE", pgx: true},
	"servicefile": {variable: "PGSERVICEFILE", pgx: true},

	"options":                   {variable: "PGOPTIONS"},
	"application_name":          {variable: "PGAPPNAME"},
	"fallback_application_name": {},
	"min_protocol_version":      {variable: "PGMINPROTOCOLVERSION", pgx: true},
	"max_protocol_version":      {variable: "PGMAXPROTOCOLVERSION", pgx: true},
	"load_balance_hosts":        {variable: "PGLOADBALANCEHOSTS", values: []string{"disable", "random"}},
	"target_session_attrs": {
		variable: "PGTARGETSESSIONATTRS", pgx: true, values: []string{"any", "read-write", "read-only", "primary", "standby", "prefer-standby"},
	},

	"connect_timeout":     {variable: "PGCONNECT_TIMEOUT", pgx: true, number: true},
	"keepalives":          {number: true},
	"keepalives_idle":     {number: true},
	"keepalives_interval": {number: true},
	"keepalives_count":    {number: true},
	"tcp_user_timeout":    {number: true},

	"sslmode":                  {variable: "PGSSLMODE", pgx: true, values: []string{"disable", "allow", "prefer", "require", "verify-ca", "verify-full"}},
	"requiressl":               {variable: "PGREQUIRESSL", values: zeroOrOne},
	"sslnegotiation":           {variable: "PGSSLNEGOTIATION", pgx: true, values: []string{"postgres", "direct"}},
	"sslcert":                  {variable: "PGSSLCERT", pgx: true},
	"sslkey":                   {variable: "PGSSLKEY", pgx: true},
	"sslpassword":              {variable: "PGSSLPASSWORD", pgx: true},
	"sslcertmode":              {variable: "PGSSLCERTMODE", pgx: true, values: []string{"disable", "allow", "require"}},
	"sslrootcert":              {variable: "PGSSLROOTCERT", pgx: true},
	"sslsni":                   {variable: "PGSSLSNI", pgx: true, values: zeroOrOne},
	"sslcrl":                   {variable: "PGSSLCRL"},
	"sslcrldir":                {variable: "PGSSLCRLDIR"},
	"sslkeylogfile":            {},
	"ssl_min_protocol_version": {variable: "PGSSLMINPROTOCOLVERSION", values: tlsVersions},
	"ssl_max_protocol_version": {variable: "PGSSLMAXPROTOCOLVERSION", values: tlsVersions},

	"require_auth":    {variable: "PGREQUIREAUTH", pgx: true},
	"channel_binding": {variable: "PGCHANNELBINDING", pgx: true, values: []string{"disable", "prefer", "require"}},
	"requirepeer":     {variable: "PGREQUIREPEER"},
	"gssencmode":      {variable: "PGGSSENCMODE", values: []string{"disable", "prefer", "require"}},

	// These have no effect. relay chooses the first two for each connection, and has neither TLS compression nor GSSAPI.
	"client_encoding": {}, "replication": {}, "sslcompression": {}, "gsslib": {}, "gssdelegation": {}, "krbsrvname": {}, "krbspn": {},

	"oauth_issuer":        {lacking: "OAuth login to Postgres"},
	"oauth_client_id":     {lacking: "OAuth login to Postgres"},
	"oauth_client_secret": {lacking: "OAuth login to Postgres"},
	"oauth_scope":         {lacking: "OAuth login to Postgres"},
	"scram_client_key":    {lacking: "login with SCRAM keys"},
	"scram_server_key":    {lacking: "login with SCRAM keys"},
}

// otherNames are what other drivers call libpq's parameters, as fold writes them.
var otherNames = map[string]string{
	"server": "host", "datasource": "host", "database": "dbname", "db": "dbname",
	"username": "user", "userid": "user", "uid": "user", "pwd": "password", "psw": "password",
	"timeout": "connect_timeout", "targetsessionattributes": "target_session_attrs",
	"rootcertificate": "sslrootcert", "sslcertificate": "sslcert",
}

// otherValues are what other drivers call libpq's values.
var otherValues = map[string]map[string]string{
	"sslmode":            {"noverify": "require"},
	"load_balance_hosts": {"true": "random", "false": "disable"},
}

// driverOptions tune another driver or its pool, as fold writes them. None names a server or asks for a protection, so relay skips them.
var driverOptions = strings.Fields(`
	pgbouncer connectionlimit pooltimeout sockettimeout statementcachesize maxconnectionlifetime maxidleconnectionlifetime
	supa workaround uselibpqcompat
	pool encoding reapingfrequency checkouttimeout idletimeout preparedstatements advisorylocks statementlimit minmessages
	serverversion charset connmaxage connhealthchecks preparedstatementcachesize asyncfallback poolsize
	poolmaxconns poolminconns poolminidleconns poolmaxconnlifetime poolmaxconnlifetimejitter poolmaxconnidletime poolhealthcheckperiod
	defaultqueryexecmode statementcachecapacity descriptioncachecapacity binaryparameters
	preparethreshold preparedstatementcachequeries preparedstatementcachesizemib rewritebatchedinserts defaultrowfetchsize stringtype
	logintimeout tcpkeepalive tcpnodelay targetservertype hostrecheckseconds assumeminserverversion preferquerymode autosave
	binarytransfer loggerlevel logservererrordetail useunicode characterencoding initialsize maxsize maxidletime
	pooling minpoolsize maxpoolsize minimumpoolsize maximumpoolsize connectionidlelifetime connectionpruninginterval connectionlifetime
	commandtimeout cancellationtimeout keepalive includeerrordetail persistsecurityinfo enlist multiplexing noresetonclose
	maxautoprepare autoprepareminusages trustservercertificate`)

// serverSettingNames has the settings that a client may give in Postgres 15 or 18, from `postgres --describe-config`.
//
//go:embed server_settings.txt
var serverSettingNames string

var (
	serverSettings = strings.Fields(serverSettingNames)
	customSetting  = regexp.MustCompile(`^[A-Za-z_]\w*(\.\w+)+$`)
	separators     = strings.NewReplacer(" ", "", "_", "", "-", "")
	libpqNames     = func() map[string]string {
		names := maps.Clone(otherNames)
		for name := range libpq {
			names[fold(name)] = name
		}
		return names
	}()
)

// fold makes "SSL Mode", "sslMode" and "sslmode" equal.
func fold(word string) string { return strings.ToLower(separators.Replace(word)) }

// libpqName returns "" for a key that is none of libpq's parameters.
func libpqName(key string) string { return libpqNames[fold(key)] }

func isSecret(name string) bool { return name == "password" || name == "sslpassword" }

func isNonValidatingFactory(p pair) bool {
	return fold(p.key) == "sslfactory" && p.value == "org.postgresql.ssl.NonValidatingFactory"
}
