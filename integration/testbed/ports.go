package testbed

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

var portsTried atomic.Int64

// FreePort picks below the range of outgoing connections, so that a port stays
// free while its server restarts. Each process starts at a place of its own.
func FreePort() int {
	const lowest, count = 10_000, 22_000
	for {
		port := lowest + (os.Getpid()*499+int(portsTried.Add(1)))%count
		if reserve(port) && canBind(port) {
			return port
		}
	}
}

// portLocks is a file that all test processes of one user share. It stays open until the process ends.
var portLocks = sync.OnceValue(func() *os.File {
	path := filepath.Join(os.TempDir(), fmt.Sprintf("relay-testbed-ports-%d", os.Getuid()))
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		panic(err)
	}
	return file
})

// reserve locks the port's byte of portLocks, so that no other package's tests take the port before its server listens.
func reserve(port int) bool {
	return syscall.FcntlFlock(portLocks().Fd(), syscall.F_SETLK, &syscall.Flock_t{Type: syscall.F_WRLCK, Start: int64(port), Len: 1}) == nil
}

// canBind does not listen. A process that is being started has a copy of every socket for a moment, and a listener would keep the port.
func canBind(port int) bool {
	socket, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		return false
	}
	defer syscall.Close(socket)
	syscall.CloseOnExec(socket)
	return syscall.SetsockoptInt(socket, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1) == nil &&
		syscall.Bind(socket, &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 1}}) == nil
}

// Loopback is the address of a local port.
func Loopback(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

func dialable(address string) error {
	conn, err := net.DialTimeout("tcp", address, time.Second)
	if err != nil {
		return err
	}
	return conn.Close()
}
