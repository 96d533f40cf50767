package testbed

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
)

// Prometheus is a throwaway server that scrapes one local port as the job "relay".
type Prometheus struct {
	port    int
	dir     string
	process *Process
}

const prometheusConfig = `global: {scrape_interval: 500ms}
scrape_configs: [{job_name: relay, static_configs: [{targets: [%q]}]}]
`

// StartPrometheus returns before the server is ready.
func StartPrometheus(scraped int) (*Prometheus, error) {
	if err := Require("prometheus"); err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "relay-prometheus-")
	if err != nil {
		return nil, err
	}
	p, config := &Prometheus{port: FreePort(), dir: dir}, filepath.Join(dir, "prometheus.yml")
	if err = os.WriteFile(config, fmt.Appendf(nil, prometheusConfig, Loopback(scraped)), 0o644); err == nil {
		p.process, err = start(exec.Command("prometheus", "--config.file", config,
			"--storage.tsdb.path", filepath.Join(dir, "data"), "--web.listen-address", Loopback(p.port)), dir)
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// Await waits until a query has a result, and returns each series' labels. It gives up at once on one that does not parse.
func (p *Prometheus) Await(query string) (series []map[string]string, err error) {
	var refused error
	err = p.process.Await(func() error {
		_, body, err := Get(p.port, "/api/v1/query?query="+url.QueryEscape(query))
		if err != nil {
			return err
		}
		var reply struct {
			ErrorType, Error string
			Data             struct {
				Result []struct{ Metric map[string]string }
			}
		}
		if json.Unmarshal([]byte(body), &reply) == nil && reply.ErrorType == "bad_data" {
			refused = fmt.Errorf("%s: %s", query, reply.Error)
		} else if len(reply.Data.Result) == 0 {
			return fmt.Errorf("%s has no result: %s", query, body)
		}
		for _, each := range reply.Data.Result {
			series = append(series, each.Metric)
		}
		return nil
	})
	return series, errors.Join(refused, err)
}

// Close ends the server and removes its files.
func (p *Prometheus) Close() {
	if p.process != nil {
		p.process.Stop(syscall.SIGKILL)
	}
	_ = os.RemoveAll(p.dir)
}

// Promtool runs Prometheus's checker to its end.
func Promtool(arguments ...string) error {
	if err := Require("promtool"); err != nil {
		return err
	}
	return runToEnd(exec.Command("promtool", arguments...))
}
