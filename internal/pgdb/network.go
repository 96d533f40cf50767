package pgdb

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os/user"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
)

var hostName = regexp.MustCompile(`^[\pL\pN._-]+$`)

func isIP(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil
}

// arrangeHosts checks host, hostaddr and port, and rewrites host and port in the order in which to try them.
// It returns each host's addresses from hostaddr, with their ports.
func (p *parameters) arrangeHosts() (addresses map[string][]string, err error) {
	if !p.namesServer() {
		return nil, nil
	}
	hosts := strings.Split(p.values["host"], ",")
	ips := strings.Split(p.values["hostaddr"], ",")
	ports := strings.Split(p.values["port"], ",")
	if p.values["host"] == "" {
		hosts = make([]string, len(ips))
	}
	if p.values["hostaddr"] == "" {
		ips = make([]string, len(hosts))
	}
	if len(ports) == 1 {
		ports = slices.Repeat(ports, len(hosts))
	}
	if len(ips) != len(hosts) || len(ports) != len(hosts) {
		return nil, errors.New("the lists host, hostaddr and port differ in length; " +
			"give one hostaddr for each host, and one port for all or for each")
	}
	addresses = map[string][]string{}
	for i := range hosts {
		if host, port, err := net.SplitHostPort(hosts[i]); err == nil && !filepath.IsAbs(hosts[i]) {
			hosts[i], ports[i] = host, port
		}
		if ips[i] != "" && (hosts[i] == "" || filepath.IsAbs(hosts[i])) {
			hosts[i] = ips[i]
		}
		ports[i] = cmp.Or(ports[i], "5432")
		switch port, err := strconv.ParseUint(ports[i], 10, 16); {
		case ips[i] != "" && !isIP(ips[i]):
			return nil, errors.New("the parameter hostaddr must be an IP address; give a name as host")
		case !hostName.MatchString(hosts[i]) && !isIP(hosts[i]) && !filepath.IsAbs(hosts[i]):
			return nil, fmt.Errorf("its host %w", errUnreadable)
		case err != nil || port == 0:
			return nil, fmt.Errorf("its port %w", errUnreadable)
		case ips[i] != "":
			addresses[hosts[i]] = append(addresses[hosts[i]], net.JoinHostPort(ips[i], ports[i]))
		}
	}
	if p.values["load_balance_hosts"] == "random" {
		rand.Shuffle(len(hosts), func(i, j int) {
			hosts[i], hosts[j] = hosts[j], hosts[i]
			ports[i], ports[j] = ports[j], ports[i]
		})
	}
	p.values["host"] = strings.Join(hosts, ",")
	p.values["port"] = strings.Join(ports, ",")
	return addresses, nil
}

// number returns 0 for a parameter that is not given.
func (p *parameters) number(name string) int {
	number, _ := strconv.Atoi(p.values[name]) // set has checked it.
	return number
}

// applyNetwork applies the parameters that concern the socket.
func (p *parameters) applyNetwork(config *pgx.ConnConfig, addresses map[string][]string) {
	lookUp := config.LookupFunc
	config.LookupFunc = func(ctx context.Context, host string) (found []string, err error) {
		if found = slices.Clone(addresses[host]); found == nil {
			found, err = lookUp(ctx, host)
		}
		if p.values["load_balance_hosts"] == "random" {
			rand.Shuffle(len(found), func(i, j int) { found[i], found[j] = found[j], found[i] })
		}
		return found, err
	}

	dialer := &net.Dialer{KeepAlive: -1}
	if p.values["keepalives"] != "0" {
		dialer.KeepAliveConfig = net.KeepAliveConfig{
			Enable:   true,
			Idle:     time.Duration(p.number("keepalives_idle")) * time.Second,
			Interval: time.Duration(p.number("keepalives_interval")) * time.Second,
			Count:    p.number("keepalives_count"),
		}
	}
	if milliseconds := p.number("tcp_user_timeout"); milliseconds > 0 {
		dialer.Control = func(network, _ string, socket syscall.RawConn) error {
			if network == "unix" {
				return nil
			}
			return setUserTimeout(socket, milliseconds)
		}
	}
	peer := p.values["requirepeer"]
	config.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dialer.DialContext(ctx, network, address)
		if local, isLocal := conn.(*net.UnixConn); isLocal && peer != "" {
			if err := checkPeer(local, peer); err != nil {
				_ = conn.Close() // Nothing was sent.
				return nil, err
			}
		}
		return conn, err
	}
}

// checkPeer requires that the named user of the operating system runs the server.
func checkPeer(conn *net.UnixConn, name string) error {
	id, err := peerID(conn)
	if err != nil {
		return fmt.Errorf("requirepeer cannot be checked: %w", err)
	}
	found, err := user.LookupId(strconv.Itoa(id))
	if err != nil {
		return relay.Misconfigured.Wrap(fmt.Errorf("requirepeer cannot be checked: %w", err))
	}
	if found.Username != name {
		return relay.Misconfigured.Wrap(fmt.Errorf("requirepeer is %q, but the user %q runs the server", name, found.Username))
	}
	return nil
}
