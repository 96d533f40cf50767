package sns_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/sinkdriver"
)

// faulting fails the aggregate "b", either with its whole request or as an entry.
func faulting(fault fakesqs.Fault) map[string]fakesqs.Behaviour {
	onEntry := func(entry fakesqs.Entry) fakesqs.Fault { return map[string]fakesqs.Fault{"b": fault}[entry.Group] }
	return map[string]fakesqs.Behaviour{
		"entry": {OnEntry: onEntry},
		"request": {OnRequest: func(_ *http.Request, entries []fakesqs.Entry) fakesqs.Fault {
			if slices.ContainsFunc(entries, func(entry fakesqs.Entry) bool { return entry.Group == "b" }) {
				return fault
			}
			return fakesqs.Fault{}
		}},
	}
}

func TestMessageThatADataProtectionPolicyDeniesIsRejected(t *testing.T) {
	for message, alone := range map[string]string{"denied": "misconfigured", "The topic's data protection policy prohibits it": "rejected"} {
		for name, behaviour := range faulting(fakesqs.Fault{Code: "AuthorizationError", Status: 403, Message: message}) {
			t.Run(name+" "+alone, func(t *testing.T) {
				_, sink := fake(t, "events.fifo", behaviour)
				driver := sinkdriver.Connect(t, sink)
				if err := driver.Expect("accepted rejected accepted", sinkdriver.Events("a", "b", "c")...)[1].Err; strings.Contains(err.Error(), "sns:Publish") {
					t.Error(err)
				}
				driver.Expect(alone, sinkdriver.Events("b")...)
			})
		}
	}
}

func TestKMSErrorNamesTheKeysPrivileges(t *testing.T) {
	for name, behaviour := range faulting(fakesqs.Fault{Code: "KMSAccessDenied", Status: 400}) {
		_, sink := fake(t, "events.fifo", behaviour)
		err := sinkdriver.Connect(t, sink).Expect("misconfigured", sinkdriver.Events("b")...)[0].Err
		if !strings.Contains(err.Error(), "kms:GenerateDataKey") || strings.Contains(err.Error(), "sns:Publish") {
			t.Errorf("%s: %v", name, err)
		}
	}
}
