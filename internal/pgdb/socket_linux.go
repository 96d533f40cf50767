package pgdb

import (
	"cmp"
	"net"
	"syscall"
)

const canCheckPeer = true

func setUserTimeout(socket syscall.RawConn, milliseconds int) error {
	const tcpUserTimeout = 0x12 // TCP_USER_TIMEOUT, which package syscall lacks on some processors.
	var callErr error
	err := socket.Control(func(fd uintptr) {
		callErr = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, tcpUserTimeout, milliseconds)
	})
	return cmp.Or(err, callErr)
}

func peerID(conn *net.UnixConn) (int, error) {
	socket, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *syscall.Ucred
	var callErr error
	err = socket.Control(func(fd uintptr) {
		peer, callErr = syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED)
	})
	if err := cmp.Or(err, callErr); err != nil {
		return 0, err
	}
	return int(peer.Uid), nil
}
