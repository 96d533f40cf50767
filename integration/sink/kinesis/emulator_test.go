package kinesis_test

import (
	"io"
	"net"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// Other tests kill relay while it sends to the emulator that they all share.
func TestEmulatorSurvivesAClientThatDiesInMidRequest(t *testing.T) {
	emulator := testbed.Own(testbed.StartKinesalite())(t)
	conn := testkit.Must(net.Dial("tcp", testbed.Loopback(emulator.Port)))(t)
	defer conn.Close()
	testkit.Must(io.WriteString(conn, "POST / HTTP/1.1\r\nHost: kinesis\r\nContent-Length: 100\r\n\r\n{"))(t)
	testkit.Check(t, conn.(*net.TCPConn).CloseWrite())
	_, _ = io.Copy(io.Discard, conn) // It ends once the server has closed the connection, or has crashed.
	emulator.NewStream(t, 1)
}
