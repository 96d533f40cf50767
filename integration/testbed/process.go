// Package testbed starts the services that the tests, the benchmarks and the
// demo run against. Everything listens on loopback, and downloads are cached
// outside the checkout. The daemon does not link it.
package testbed

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/relay/relay/internal/testkit"
)

// Process is a child that does not outlive this one.
type Process struct {
	command *exec.Cmd
	logPath string
	exited  chan struct{}
}

// start sends the command's stderr, and its stdout unless that is set, to a log in dir.
func start(command *exec.Cmd, dir string) (*Process, error) {
	log, err := os.CreateTemp(dir, filepath.Base(command.Path)+"-*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	if command.Stderr = log; command.Stdout == nil {
		command.Stdout = log
	}
	if command.SysProcAttr == nil {
		command.SysProcAttr = &syscall.SysProcAttr{}
	}
	dieWithParent(command.SysProcAttr)
	if err := command.Start(); err != nil {
		return nil, err
	}
	process := &Process{command: command, logPath: log.Name(), exited: make(chan struct{})}
	go func() {
		_ = command.Wait() // ProcessState has the result.
		close(process.exited)
	}()
	return process, nil
}

// Log is what the process has written so far.
func (p *Process) Log() string {
	log, _ := os.ReadFile(p.logPath)
	return string(log)
}

// PID is the process's id.
func (p *Process) PID() int { return p.command.Process.Pid }

// Signal does nothing if the process has exited.
func (p *Process) Signal(signal syscall.Signal) { _ = p.command.Process.Signal(signal) }

// Wait returns the exit status, or -1 if a signal ended the process. It kills one that takes too long.
func (p *Process) Wait() int {
	select {
	case <-p.exited:
	case <-time.After(testkit.Patience):
		p.Signal(syscall.SIGKILL)
		<-p.exited
	}
	return p.command.ProcessState.ExitCode()
}

// Stop signals the process and waits for it.
func (p *Process) Stop(signal syscall.Signal) int {
	p.Signal(signal)
	return p.Wait()
}

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// CPU is the time that the process used. It must have exited.
func (p *Process) CPU() time.Duration {
	return p.command.ProcessState.UserTime() + p.command.ProcessState.SystemTime()
}

// Await waits for check to pass while the process lives.
func (p *Process) Await(check func() error) error {
	err := testkit.Until(func() error {
		exited := p.Exited()
		err := check()
		if err != nil && exited {
			return testkit.FinalError{Err: fmt.Errorf("the process exited: %w", err)}
		}
		return err
	})
	if err != nil {
		log := p.Log()
		return fmt.Errorf("%w\n%s", err, log[max(0, len(log)-4000):])
	}
	return nil
}

func runToEnd(command *exec.Cmd) error {
	if output, err := command.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", command, err, output)
	}
	return nil
}

// Require returns testkit.ErrUnavailable if one of the programs is not installed.
func Require(programs ...string) error {
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("%s is %w", program, testkit.ErrUnavailable)
		}
	}
	return nil
}
