package pgdb

import (
	"cmp"
	"net"
	"syscall"
)

const canCheckPeer = true

func setUserTimeout(socket syscall.RawConn, milliseconds int) error {
	const tcpUserTimeout = 0x12 // TCP_USER_TIMEOUT, which package syscall lacks on some processors.
	var refusal error
	err := socket.Control(func(fd uintptr) {
		refusal = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, tcpUserTimeout, milliseconds)
	})
	return cmp.Or(err, refusal)
}

func peerID(conn *net.UnixConn) (int, error) {
	socket, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *syscall.Ucred
	var refusal error
	err = socket.Control(func(fd uintptr) {
		peer, refusal = syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED)
	})
	if err := cmp.Or(err, refusal); err != nil {
		return 0, err
	}
	return int(peer.Uid), nil
}
