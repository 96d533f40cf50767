package kafka

import (
	"net"
	"slices"
	"strings"
	"time"
)

// defaults are the values of the keys that a config leaves out. A zero means no value of the sink's own.
type defaults struct {
	compression    string
	maxRequestSize int
	timeout        time.Duration
}

// eventHubsDomains are those of Azure's public, US government and Chinese clouds.
var eventHubsDomains = []string{".servicebus.windows.net", ".servicebus.usgovcloudapi.net", ".servicebus.chinacloudapi.cn"}

func defaultsFor(brokers []string) defaults {
	if slices.ContainsFunc(brokers, isEventHubs) {
		// Event Hubs refuses snappy, closes the connection on a request above 1,046,528 bytes, and may take 20 s to answer.
		return defaults{compression: "none", maxRequestSize: 1_040_000, timeout: 30 * time.Second}
	}
	return defaults{compression: "snappy"}
}

func isEventHubs(broker string) bool {
	host, _, _ := net.SplitHostPort(broker) // checkBrokers reports a bad address.
	host = strings.TrimSuffix(strings.ToLower(host), ".")
	return slices.ContainsFunc(eventHubsDomains, func(domain string) bool { return strings.HasSuffix(host, domain) })
}
