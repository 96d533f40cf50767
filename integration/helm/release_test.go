package helm

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

const (
	deploymentName = "deployment/relay"
	hookName       = "job/relay-init"
)

// release is the guide's installation, with its database and broker.
type release struct {
	kubelet
	postgres *testbed.Postgres
	broker   *testbed.Kafka
	replicas []*runningContainer
	events   int
}

// TestGuide follows docs/guides/kubernetes.md. Each step builds on the one before.
func TestGuide(t *testing.T) {
	t.Parallel()
	r := &release{
		kubelet:  kubelet{newNamespace(t), testkit.Must(testbed.BuildRelay(t.TempDir()))(t)},
		postgres: testbed.Own(testbed.StartPostgres())(t),
		broker:   testbed.Own(testbed.StartFakeKafka())(t),
	}
	for _, topic := range []string{"flight.events", "flight.audit"} {
		testkit.Check(t, r.broker.CreateTopic(topic, 1))
	}
	r.createSecrets()
	r.install()
	r.grant()
	r.expectDelivery("flight.events")

	const secondSink = `        audit: {type: kafka, brokers: "${file:/run/secrets/kafka/brokers}", topic: "{aggregate_type}.audit"}` + "\n"
	values := printed(t, "config: |")
	r.expectRefusedUpgrade(strings.Replace(values, "topic:", "topik:", 1), "topik")
	r.kubectl("patch", "secret/relay-database-owner", "--patch", `{"stringData": {"dsn": "`+r.url("relay_owner")+`"}}`)
	r.expectRefusedUpgrade(strings.Replace(values, "database/url", "database/dsn", 1), "container check exited with")
	r.upgradeConfig(values + secondSink)
	r.expectDelivery("flight.audit")

	r.rotateSecret()
	r.expectDelivery("flight.events")

	r.stopLeader()
	r.expectDelivery("flight.events")

	testkit.Must(r.Run("helm", "uninstall", "relay"))(t)
	if left := r.kubectl("get", "deployments,services,configmaps,poddisruptionbudgets", "-o", "name"); left != "" {
		t.Errorf("helm uninstall left:\n%s", left)
	}
}

func (r *release) url(user string) string {
	return fmt.Sprintf("postgres://%s@%s/app?sslmode=disable", user, testbed.Loopback(r.postgres.Port))
}

func (r *release) sql(user, statements string) {
	r.t.Helper()
	testkit.Check(r.t, testbed.Exec(r.url(user), statements))
}

func (r *release) createSecrets() {
	testkit.Check(r.t, testbed.Exec(r.postgres.URL("postgres"), "CREATE DATABASE app"))
	r.sql("postgres", "CREATE USER relay_owner; CREATE USER relay_user;"+printed(r.t, "GRANT CREATE"))
	testkit.Must(r.Run("env", "DATABASE_URL="+r.url("relay_user"), "OWNER_DATABASE_URL="+r.url("relay_owner"), "KAFKA_BROKERS="+r.broker.Address,
		"sh", "-ec", printed(r.t, "kubectl create secret")))(r.t)
}

func (r *release) install() {
	if log, succeeded := r.helm(printed(r.t, "helm install"), hookName); !succeeded {
		r.t.Fatal(log)
	}
	if pod := r.podOf(deploymentName); strings.Contains(pod, "relay-database-owner") {
		r.t.Fatalf("the daemon's pods get the owner's Secret: %s", pod)
	}
	if r.replicas = r.startReplicas(deploymentName); len(r.replicas) != 2 {
		r.t.Fatalf("the Deployment has %d replicas", len(r.replicas))
	}
}

// grant expects live but unready pods before the grants, and ready pods after them.
func (r *release) grant() {
	for _, replica := range r.replicas {
		testkit.Check(r.t, replica.Await(func() error {
			if !strings.Contains(replica.Log(), "permission denied") {
				return errors.New("postgres has not refused the daemon's user yet")
			}
			return nil
		}))
		replica.awaitProbe(replica.spec.LivenessProbe, true)
		replica.awaitProbe(replica.spec.ReadinessProbe, false)
	}
	r.sql("relay_owner", printed(r.t, "GRANT USAGE"))
	for _, replica := range r.replicas {
		replica.awaitProbe(replica.spec.ReadinessProbe, true)
	}
}

// expectDelivery writes an event, and waits for it in the topic.
func (r *release) expectDelivery(topic string) {
	r.t.Helper()
	r.events++
	flight := fmt.Sprint("RL", r.events)
	r.sql("relay_owner", "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) VALUES ('flight', '"+flight+"', 'FlightBooked', '{}')")
	testkit.Check(r.t, r.replicas[0].Await(func() error {
		messages, err := r.broker.Read(topic)
		if err == nil && !slices.ContainsFunc(messages, func(m testbed.Message) bool { return m.Headers["aggregate_id"] == flight }) {
			err = fmt.Errorf("%s has no event of %s", topic, flight)
		}
		return err
	}))
}

func (r *release) runningConfig() string {
	return get[configMap](r.namespace, "configmap/relay").Data["relay.yaml"]
}

func (r *release) expectRefusedUpgrade(values, reason string) {
	r.t.Helper()
	before := r.runningConfig()
	r.write(valuesFile, values)
	log, succeeded := r.helm(printed(r.t, "helm upgrade"), hookName)
	if succeeded || !strings.Contains(log, reason) || !strings.Contains(log, "pre-upgrade hooks failed") {
		r.t.Fatalf("the upgrade did not fail at the hook with %q:\n%s", reason, log)
	}
	if after := r.runningConfig(); after != before {
		r.t.Fatalf("a failed upgrade changed the daemon's config to:\n%s", after)
	}
	if get[workload](r.namespace, hookName).Metadata.UID == "" {
		r.t.Fatal("the failed Job is gone, and its log with it")
	}
}

// upgradeConfig expects the running pods to start the route app/audit.
func (r *release) upgradeConfig(values string) {
	before := r.podOf(deploymentName) + r.kubectl("get", deploymentName, "-o", "jsonpath={.spec.template.metadata}")
	r.write(valuesFile, values)
	if log, succeeded := r.helm(printed(r.t, "helm upgrade"), hookName); !succeeded {
		r.t.Fatal(log)
	}
	if after := r.podOf(deploymentName) + r.kubectl("get", deploymentName, "-o", "jsonpath={.spec.template.metadata}"); after != before {
		r.t.Fatalf("a change of the config would restart the pods:\n%s\n%s", before, after)
	}
	for _, replica := range r.replicas {
		replica.updateVolumes()
	}
	r.leaderOf("audit")
}

// leaderOf waits for a replica to lead the route of a sink, and returns its index.
func (r *release) leaderOf(sink string) (leader int) {
	r.t.Helper()
	testkit.Eventually(r.t, "a replica leads "+sink, func() bool {
		leader = slices.IndexFunc(r.replicas, func(replica *runningContainer) bool {
			leads, err := testbed.Metric(replica.port, "relay_leader", sink+`"`)
			return err == nil && leads == 1
		})
		return leader >= 0
	})
	return leader
}

// rotateSecret moves the daemon to another Postgres user, and locks the old one out.
func (r *release) rotateSecret() {
	r.sql("postgres", "CREATE USER relay_next IN ROLE relay_user")
	r.kubectl("patch", "secret/relay-database", "--patch", `{"stringData": {"url": "`+r.url("relay_next")+`"}}`)
	for _, replica := range r.replicas {
		replica.updateVolumes()
	}
	r.sql("postgres", "ALTER USER relay_user NOLOGIN")
	r.sql("postgres", "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'relay_user'")
}

func (r *release) stopLeader() {
	leader := r.leaderOf("events")
	if status := r.replicas[leader].Stop(syscall.SIGTERM); status != 0 {
		r.t.Fatalf("exit status %d after SIGTERM:\n%s", status, r.replicas[leader].Log())
	}
	r.replicas = slices.Delete(r.replicas, leader, leader+1)
}
