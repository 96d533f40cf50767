package testbed

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"

	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/testkit"
)

// emulator is a third party's server. Its clients need IsolateAWS.
type emulator struct {
	Port     int
	Endpoint string

	dir     string
	process *Process
}

// startEmulator runs the command that serves a port, and returns the settings for a client.
func startEmulator(name string, command func(port int) *exec.Cmd) (e emulator, config aws.Config, err error) {
	e.Port = FreePort()
	e.Endpoint = "http://" + Loopback(e.Port)
	if config, err = awsx.Load(context.Background(), awsx.Options{Region: "us-east-1"}); err != nil {
		return e, config, err
	}
	config.BaseEndpoint = new(e.Endpoint)
	if e.dir, err = os.MkdirTemp("", "relay-"+name+"-"); err != nil {
		return e, config, err
	}
	if e.process, err = start(command(e.Port), e.dir); err != nil {
		return e, config, err
	}
	return e, config, e.process.Await(func() error { return dialable(Loopback(e.Port)) })
}

// Close ends the emulator.
func (e *emulator) Close() {
	if e.process.Exited() {
		fmt.Fprintf(os.Stderr, "testbed: the emulator at %s has crashed:\n%s\n", e.Endpoint, e.process.Log())
	}
	e.process.Stop(syscall.SIGKILL)
	_ = os.RemoveAll(e.dir)
}

// Moto emulates DynamoDB, with a stream of one shard for each table, and EventBridge.
type Moto struct {
	emulator
	Client *dynamodb.Client
}

// motoServer takes one request at a time, since moto does not make a conditional write atomic.
const motoServer = `
import logging, sys, threading
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import run_simple
app, lock = DomainDispatcherApplication(create_backend_app), threading.Lock()
for service in "dynamodb", "dynamodbstreams":
    app.app_instances[service] = create_backend_app(service)
def serial(environ, respond):
    with lock:
        return app(environ, respond)
logging.getLogger("werkzeug").setLevel(logging.ERROR)
run_simple("127.0.0.1", int(sys.argv[1]), serial, threaded=True)
`

// StartMoto installs only the parts of moto that DynamoDB and EventBridge need.
func StartMoto() (*Moto, error) {
	const version = "5.2.7"
	if err := Require("python3"); err != nil {
		return nil, err
	}
	environment, err := installed("moto-events-"+version, func(dir string) error {
		if err := runToEnd(exec.Command("python3", "-m", "venv", dir)); err != nil {
			return err
		}
		return runToEnd(exec.Command(filepath.Join(dir, "bin", "pip"), "install", "--quiet", "moto[dynamodb,dynamodbstreams,events]=="+version, "flask", "flask-cors"))
	})
	if err != nil {
		return nil, err
	}
	server, config, err := startEmulator("moto", func(port int) *exec.Cmd {
		return exec.Command(filepath.Join(environment, "bin", "python"), "-c", motoServer, strconv.Itoa(port))
	})
	if err != nil {
		return nil, err
	}
	return &Moto{server, dynamodb.NewFromConfig(config)}, nil
}

var sharedMoto = share(StartMoto)

// SharedMoto is the emulator.
func SharedMoto(t testing.TB) *Moto {
	t.Helper()
	return testkit.Must(sharedMoto())(t)
}

// NewTable creates a table with string keys and no stream, and returns its name.
func (m *Moto) NewTable(t testing.TB, keys ...string) string {
	t.Helper()
	name := Name(t)
	if _, err := awsx.EnsureTable(t.Context(), m.Client, name, keys...); err != nil {
		t.Fatal(fmt.Errorf("%w\n%s", err, m.process.Log()))
	}
	return name
}
