package testbed

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/relay/relay/internal/testkit"
)

// Connect is a Kafka Connect worker that has Debezium's Postgres connector.
type Connect struct {
	*Process
	port int
	dir  string
}

const workerSettings = `bootstrap.servers=%s
listeners=http://%s
key.converter=org.apache.kafka.connect.json.JsonConverter
value.converter=org.apache.kafka.connect.json.JsonConverter
key.converter.schemas.enable=false
value.converter.schemas.enable=false
offset.storage.file.filename=offsets
offset.flush.interval.ms=500
plugin.discovery=service_load
`

// Connector is Debezium on one database.
type Connector struct {
	// Name is also that of its slot and its publication, and its topic.prefix.
	Name     string
	Database *Database
	// Settings are further lines of a properties file.
	Settings string
}

const connectorSettings = `name=%[1]s
connector.class=io.debezium.connector.postgresql.PostgresConnector
database.hostname=127.0.0.1
database.port=%[2]d
database.user=postgres
database.dbname=%[3]s
database.sslmode=disable
plugin.name=pgoutput
slot.name=%[1]s
publication.name=%[1]s
topic.prefix=%[1]s
poll.interval.ms=20
status.update.interval.ms=200
%[4]s
`

// Worker says how Kafka Connect runs.
type Worker struct {
	JVM []string
	// Settings are further lines of its properties file.
	Settings string
}

// StartConnect is Worker.Start for a small worker that starts quickly.
func StartConnect(broker *Kafka, connectors ...Connector) (*Connect, error) {
	return Worker{JVM: []string{"-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"}}.Start(broker, connectors...)
}

// Start returns while the connectors are still starting.
func (w Worker) Start(broker *Kafka, connectors ...Connector) (*Connect, error) {
	libraries, err := mavenLibraries("debezium-3.7.1", "org.apache.kafka:connect-runtime:4.4.0", "org.apache.kafka:connect-json:4.4.0",
		"org.apache.kafka:connect-transforms:4.4.0", "io.debezium:debezium-connector-postgres:3.7.1.Final", "org.slf4j:slf4j-simple:1.7.36")
	if err != nil {
		return nil, err
	}
	c := &Connect{port: FreePort()}
	if c.dir, err = os.MkdirTemp("", "relay-connect-"); err != nil {
		return nil, err
	}
	command := exec.Command("java", w.JVM...)
	command.Args = append(command.Args, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", libraries, "org.apache.kafka.connect.cli.ConnectStandalone")
	files := []string{fmt.Sprintf(workerSettings, broker.Address, Loopback(c.port)) + w.Settings}
	for _, each := range connectors {
		files = append(files, fmt.Sprintf(connectorSettings, each.Name, each.Database.Server.Port, each.Database.Name, each.Settings))
	}
	for i, content := range files {
		name := filepath.Join(c.dir, fmt.Sprint(i, ".properties"))
		if command.Args = append(command.Args, name); err == nil {
			err = os.WriteFile(name, []byte(content), 0o644)
		}
	}
	if command.Dir = c.dir; err == nil {
		c.Process, err = start(command, c.dir)
	}
	if err != nil {
		_ = os.RemoveAll(c.dir)
		return nil, err
	}
	return c, nil
}

// StopConnector asks the worker to stop one, as an operator would.
func (c *Connect) StopConnector(name string) error {
	ctx, cancel := context.WithTimeout(context.Background(), testkit.Patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodPut, "http://"+Loopback(c.port)+"/connectors/"+name+"/stop", strings.NewReader(""))
	if err != nil {
		return err
	}
	reply, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode/100 != 2 {
		return fmt.Errorf("stopping connector %s: %s", name, reply.Status)
	}
	return nil
}

// Close kills the worker and removes its files.
func (c *Connect) Close() {
	c.Stop(syscall.SIGKILL)
	_ = os.RemoveAll(c.dir)
}
