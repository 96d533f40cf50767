package testbed

import (
	"encoding/binary"
	"io"
	"maps"
	"net"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/relay/relay/internal/testkit"
)

// StartStartupFilter returns the port of a proxy that acts as Neon's does. It drops all but five startup parameters,
// and gives its client a process id of its own making. It does not speak TLS.
func StartStartupFilter(t testing.TB, server *Postgres) int {
	listener := testkit.Must(net.Listen("tcp", Loopback(0)))(t)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go filterStartup(client, Loopback(server.Port))
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port
}

// filterStartup ends the connection at any error, which the client then reports.
func filterStartup(client net.Conn, address string) {
	defer client.Close()
	first, _ := pgproto3.NewBackend(client, client).ReceiveStartupMessage()
	startup, ok := first.(*pgproto3.StartupMessage)
	if !ok {
		return
	}
	server, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	maps.DeleteFunc(startup.Parameters, func(name, _ string) bool {
		return !slices.Contains([]string{"user", "database", "application_name", "replication", "options"}, name)
	})
	encoded, _ := startup.Encode(nil)
	_, _ = server.Write(encoded)
	go func() {
		defer server.Close()
		_, _ = io.Copy(server, client)
	}()
	for header := make([]byte, 5); header[0] != 'K'; {
		if _, err := io.ReadFull(server, header); err != nil {
			return
		}
		body := make([]byte, binary.BigEndian.Uint32(header[1:])-4)
		if _, err := io.ReadFull(server, body); err != nil {
			return
		}
		if header[0] == 'K' {
			body[0] ^= 0x40
		}
		_, _ = client.Write(slices.Concat(header, body))
	}
	_, _ = io.Copy(client, server)
}
