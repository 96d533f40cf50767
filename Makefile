GOLANGCI_LINT := github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
VERSION := $(shell git describe --tags --always --dirty 2>/dev/null)
FUZZTIME ?= 10s
BUILDER ?= buildah
IMAGE ?= relay
# integration/ is a module of its own. The two packages whose tests take longest come first, so that they start first.
PACKAGES := ./integration ./integration/source/postgres ./integration/... ./...

.PHONY: build demo screenshot test test-short sim chaos planted fuzz lint docs bench image-files image packages test-packages lint-deploy

build: ## Compile bin/relay.
	go build -ldflags '-X main.version=$(VERSION)' -o bin/relay ./cmd/relay

demo: build ## Relay bookings through a kill, and audit the result. KEEP=1 then stays up with the status page.
	@go build -o bin/demo ./integration/demo
	@# Ctrl-C makes both `go run` and a waiting shell fail, so make has to wait for the demo itself.
	@exec bin/demo $(if $(filter-out 0,$(KEEP)),-keep) "$(CURDIR)/bin/relay"

screenshot: ## Take docs/status-page.png again, and leave dark and phone views in bin/screenshots.
	go test -count=1 ./integration/demo -screenshots "$(CURDIR)/bin/screenshots"
	cp bin/screenshots/light.png docs/status-page.png

test: ## Run every test that this machine can, and list the others.
	@skips=$$(mktemp); \
	RELAY_TEST_SKIP_LIST=$$skips go test -count=1 -timeout=40m -parallel=3 $(TESTFLAGS) $(PACKAGES); status=$$?; \
	if [ -s $$skips ]; then echo; echo "Not tested in full on this machine:"; sort -u $$skips | sed 's/^/  /'; \
	else echo "Nothing was skipped."; fi; \
	rm -f $$skips; exit $$status

test-short: ## Run the tests that need no service.
	go test -short $(TESTFLAGS) ./...

sim: ## Simulate faults for SEEDS seeds starting at FROM, or trace one SEED.
	@go test -C internal/route -timeout=1h -run '^TestSimulation$$' -seeds $(or $(SEEDS),3000) -from $(or $(FROM),1) -seed $(or $(SEED),0)

chaos: build ## Put two instances through faults on real Postgres and Kafka, and judge what arrived.
	go run ./integration/chaos $(CHAOSFLAGS) "$(CURDIR)/bin/relay"

planted: ## Plant each bug of testdata/planted, or those in BUGS, and check that it is caught.
	@testdata/planted/run $(BUGS)

fuzz: ## Run each fuzz test for FUZZTIME.
	@grep -r --include='*_test.go' -o '^func Fuzz[A-Za-z]*' . | while IFS=': ' read -r file _ name; do \
		go test -run='^$$' -fuzz="^$$name\$$" -fuzztime=$(FUZZTIME) "$$(dirname "$$file")" || exit 1; \
	done

lint: ## Type-check and lint all code, tests too.
	go vet $(PACKAGES)
	go run $(GOLANGCI_LINT) run $(PACKAGES)

docs: ## Generate docs/reference from the code, and add new names to the list of released ones.
	go test -count=1 ./integration/reference -run 'TestReferencesAreCurrent|TestReleasedNamesStay' -update

bench: build ## Compare relay with Debezium and bare pumps, on real Postgres and Kafka.
	go build -o bin/pump ./integration/bench/pump
	go run ./integration/bench -bin "$(CURDIR)/bin" $(BENCHFLAGS)

image-files: ## Write the image's file system to bin/image, for GOARCH and with the certificates in CA_BUNDLE.
	deploy/stage-image

image: image-files ## Build the container image IMAGE with BUILDER, which may also be docker or podman.
	$(BUILDER) build --platform "linux/$$(go env GOARCH)" --file deploy/Dockerfile --tag $(IMAGE) .

packages: ## Build a static binary and a deb for linux/amd64 into bin/dist. It needs goreleaser.
	goreleaser release --snapshot --clean

test-packages: packages ## Relay an event with each of those, the image and a `go install` of HEAD. The image needs buildah and root.
	go test -count=1 -v -timeout=20m -tags packages ./integration/packages

lint-deploy: ## Validate deploy/, the workflow and the release config; docs/deploying.md lists the tools.
	deploy/lint
