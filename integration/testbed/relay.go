package testbed

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// BuildRelay compiles the daemon into dir and returns its path. It must be called inside the checkout.
func BuildRelay(dir string, flags ...string) (string, error) {
	binary := filepath.Join(dir, "relay")
	arguments := append(append([]string{"build", "-o", binary}, flags...), "github.com/relay/relay/cmd/relay")
	return binary, runToEnd(exec.Command("go", arguments...))
}

// Command is a started program whose standard output is kept apart from its log.
type Command struct {
	*Process
	outputPath string
}

// StartCommand runs a program in dir, which also takes its output.
func StartCommand(dir, program string, arguments ...string) (*Command, error) {
	output, err := os.CreateTemp(dir, "stdout-*")
	if err != nil {
		return nil, err
	}
	defer output.Close()
	command := exec.Command(program, arguments...)
	command.Dir, command.Stdout = dir, output
	process, err := start(command, dir)
	return &Command{process, output.Name()}, err
}

// Output is what the program has written to standard output so far.
func (c *Command) Output() string {
	output, _ := os.ReadFile(c.outputPath)
	return string(output)
}

// Get fetches a path from a local port.
func Get(port int, path string) (status int, body string, err error) {
	client := http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	reply, err := client.Get("http://" + Loopback(port) + path)
	if err != nil {
		return 0, "", err
	}
	defer reply.Body.Close()
	content, err := io.ReadAll(reply.Body)
	return reply.StatusCode, string(content), err
}

// Metric sums the samples of a metric whose labels contain all the given texts.
func Metric(port int, name string, labels ...string) (float64, error) {
	_, body, err := Get(port, "/metrics")
	if err != nil {
		return 0, err
	}
	sum, found := 0.0, false
samples:
	for lines := bufio.NewScanner(strings.NewReader(body)); lines.Scan(); {
		line := lines.Text()
		if !strings.HasPrefix(line, name+"{") && !strings.HasPrefix(line, name+" ") {
			continue
		}
		for _, label := range labels {
			if !strings.Contains(line, label) {
				continue samples
			}
		}
		value, err := strconv.ParseFloat(line[strings.LastIndexByte(line, ' ')+1:], 64)
		if err != nil {
			return 0, err
		}
		sum, found = sum+value, true
	}
	if !found {
		return 0, fmt.Errorf("no metric %s %v", name, labels)
	}
	return sum, nil
}
