package main

import (
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/relay/relay/integration/testbed"
)

// latency is each link's when it is healthy. Without any, relay would spend both cores on calls of one event each.
const latency = 30 * time.Millisecond

// instance is a place where relay runs, with a way of its own to each service.
type instance struct {
	name, binary, dir       string
	port                    int
	postgres, kafka, dynamo []*testbed.Proxy
	// links lead to the proxies for Postgres, and can stall in the middle of a write.
	links []*testbed.Link
	// sharedBroker is the world's.
	sharedBroker int

	mutex    sync.Mutex
	settings settings
	// process is nil while the instance is meant to be down.
	process *testbed.Command
	// offence is the first that an earlier process committed.
	offence error
}

func (w *world) newInstance(name string, kafka []*testbed.Proxy) (*instance, error) {
	i := &instance{name: name, binary: w.binary, dir: w.path(name), port: testbed.FreePort(), kafka: kafka, sharedBroker: w.sharedBroker}
	i.settings = settings{timeout: timeoutAtRest, buffer: buffers[0], compression: compressions[0]}
	endpoint, err := url.Parse(w.stream.Endpoint)
	if err != nil {
		return nil, err
	}
	streamPort, _ := strconv.Atoi(endpoint.Port()) // The URL has parsed.
	var proxies []*testbed.Proxy
	for _, port := range []int{w.postgres.Servers[0].Port, w.postgres.Servers[1].Port, streamPort} {
		proxy, err := testbed.StartProxy(port)
		if err != nil {
			return nil, err
		}
		proxies = append(proxies, proxy)
	}
	i.postgres, i.dynamo = proxies[:2], proxies[2:]
	for _, proxy := range i.postgres {
		link, err := testbed.StartLink("tcp", testbed.Loopback(proxy.Port))
		if err != nil {
			return nil, err
		}
		i.links = append(i.links, link)
	}
	for _, proxy := range slices.Concat(proxies, kafka) {
		proxy.SetDelay(latency)
	}
	if err := os.Mkdir(i.dir, 0o755); err != nil {
		return nil, err
	}
	return i, i.writeConfig(i.config())
}

func (i *instance) writeConfig(text string) error {
	path := filepath.Join(i.dir, "relay.yaml")
	if err := os.WriteFile(path+".new", []byte(text), 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// do runs a command to its end.
func (i *instance) do(arguments ...string) error {
	command, err := testbed.StartCommand(i.dir, i.binary, arguments...)
	if err != nil {
		return err
	}
	if status := command.Wait(); status != 0 {
		log := command.Log()
		return fmt.Errorf("relay %s exited %d:\n%s", strings.Join(arguments, " "), status, log[max(0, len(log)-2000):])
	}
	return nil
}

// start returns once the process can take a SIGHUP.
func (i *instance) start() (err error) {
	i.mutex.Lock()
	defer i.mutex.Unlock()
	process, err := testbed.StartCommand(i.dir, i.binary, "run")
	if err != nil {
		return err
	}
	i.process = process
	return process.Await(func() error {
		_, _, err := testbed.Get(i.port, "/healthz")
		return err
	})
}

// stop returns the exit status, or 0 if the instance was down.
func (i *instance) stop(signal syscall.Signal) (status int) {
	i.mutex.Lock()
	defer i.mutex.Unlock()
	if i.process == nil {
		return 0
	}
	i.inspect()
	status = i.process.Stop(signal)
	i.readLog()
	i.process = nil
	return status
}

func (i *instance) stopCleanly() error {
	if status := i.stop(syscall.SIGTERM); status != 0 {
		return fmt.Errorf("the %s exited %d after SIGTERM", i.name, status)
	}
	return nil
}

func (i *instance) signal(signal syscall.Signal) {
	i.mutex.Lock()
	defer i.mutex.Unlock()
	if i.process != nil {
		i.process.Signal(signal)
	}
}

// reload changes the settings, and tells the process if there is one.
func (i *instance) reload(change func(*settings)) error {
	i.mutex.Lock()
	change(&i.settings)
	err := i.writeConfig(i.config())
	i.mutex.Unlock()
	i.signal(syscall.SIGHUP)
	return err
}

func (i *instance) deployed() deploy {
	i.mutex.Lock()
	defer i.mutex.Unlock()
	return i.settings.deploy
}

// leading returns nil if the instance leads a route.
func (i *instance) leading() error {
	led, err := testbed.Metric(i.port, "relay_leader")
	if err == nil && led == 0 {
		err = fmt.Errorf("the %s leads no route", i.name)
	}
	return err
}

// offences are what no fault here excuses. relay logs as an error only what needs a person: a halt, a parked event, a refused config.
var offences = []string{"level=ERROR", "panic: ", "lost acknowledged records", "has lost records"}

// misconduct returns an error once a process has ended by itself, or logged an offence.
func (i *instance) misconduct() error {
	i.mutex.Lock()
	defer i.mutex.Unlock()
	if i.process != nil {
		i.inspect()
	}
	return i.offence
}

func (i *instance) inspect() {
	exited := i.process.Exited()
	if i.readLog(); exited && i.offence == nil {
		i.offence = fmt.Errorf("the %s exited %d by itself", i.name, i.process.Wait())
	}
}

func (i *instance) readLog() {
	if i.offence != nil {
		return
	}
	for line := range strings.Lines(i.process.Log()) {
		if slices.ContainsFunc(offences, func(offence string) bool { return strings.Contains(line, offence) }) {
			i.offence = fmt.Errorf("the %s logged: %s", i.name, strings.TrimSpace(line))
			return
		}
	}
}

func (i *instance) close() {
	i.stop(syscall.SIGKILL)
	for _, link := range i.links {
		link.Close()
	}
	for _, proxy := range slices.Concat(i.postgres, i.dynamo) {
		proxy.Close()
	}
}
