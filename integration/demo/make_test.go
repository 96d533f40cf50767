package main

import (
	"bufio"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// standIn ends as the demo does: with status 0 on Ctrl-C. It also ends when the test closes its input.
const standIn = `package main

import (
	"io"
	"os"
	"os/signal"
)

func main() {
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt)
	go func() { io.Copy(io.Discard, os.Stdin); os.Exit(1) }()
	os.Stdout.WriteString(os.Args[1] + "\n")
	<-interrupted
}
`

func TestCtrlCIsNoErrorToMake(t *testing.T) {
	testkit.Check(t, testbed.Require("make"))
	dir := t.TempDir()
	testkit.Check(t, os.CopyFS(dir, fstest.MapFS{
		"Makefile":                 {Data: testkit.Must(os.ReadFile("../../Makefile"))(t)},
		"go.mod":                   {Data: []byte("module standin\n")},
		"integration/demo/main.go": {Data: []byte(standIn)},
	}))
	var complaints strings.Builder
	command := exec.Command("make", "-o", "build", "demo", "KEEP=1")
	command.Dir, command.Stderr, command.SysProcAttr = dir, &complaints, &syscall.SysProcAttr{Setpgid: true}
	command.Env = append(os.Environ(), "GOWORK=off", "GOFLAGS=-buildvcs=false", "MAKEFLAGS=", "MAKELEVEL=")
	defer testkit.Must(command.StdinPipe())(t).Close()
	output := testkit.Must(command.StdoutPipe())(t)
	testkit.Check(t, command.Start())
	line, err := bufio.NewReader(output).ReadString('\n')
	if err == nil {
		testkit.Check(t, syscall.Kill(-command.Process.Pid, syscall.SIGINT))
	}
	_ = command.Wait() // make itself ends by the signal, whatever its recipe does.
	if line != "-keep\n" || strings.Contains(complaints.String(), "demo] ") {
		t.Errorf("the demo printed %q, and make printed %q", line, complaints.String())
	}
}
