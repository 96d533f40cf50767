package main

import (
	"bytes"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"syscall"

	"github.com/relay/relay/integration/testbed"
)

// program is a contender that has been started.
type program struct {
	*testbed.Process
	stop func()
}

func (r *rig) launch(command ...string) (program, error) {
	started, err := testbed.StartCommand(r.dir, command[0], command[1:]...)
	return program{started.Process, func() { started.Stop(syscall.SIGTERM) }}, err
}

var highWaterMark = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)

// peakMiB does not use rusage, whose peak includes the parent's at the time of the fork.
func peakMiB(pid int) float64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if match := highWaterMark.FindSubmatch(status); match != nil {
		kib, _ := strconv.ParseFloat(string(match[1]), 64)
		return kib / 1024
	}
	return 0
}

// cpuSeconds is what a live process has used so far.
func cpuSeconds(pid int) float64 {
	const userField, systemField, ticksPerSecond = 11, 12, 100
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) <= systemField {
		return 0
	}
	user, _ := strconv.ParseFloat(string(fields[userField]), 64)
	system, _ := strconv.ParseFloat(string(fields[systemField]), 64)
	return (user + system) / ticksPerSecond
}
