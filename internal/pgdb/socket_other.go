//go:build !linux

package pgdb

import (
	"errors"
	"net"
	"syscall"
)

const canCheckPeer = false

// setUserTimeout does nothing, as in libpq on a system without TCP_USER_TIMEOUT.
func setUserTimeout(syscall.RawConn, int) error { return nil }

func peerID(*net.UnixConn) (int, error) { return 0, errors.ErrUnsupported }
