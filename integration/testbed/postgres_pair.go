package testbed

import (
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
)

// PostgresPair is a primary and a synchronous standby that copies its slots, as
// docs/reference/wal.md advises. They keep their ports when they change places.
type PostgresPair struct {
	Servers [2]*Postgres

	primary atomic.Int32
}

// StartPostgresPair runs version 18. Each setting is "name=value".
func StartPostgresPair(settings ...string) (*PostgresPair, error) {
	first, err := StartPostgres18(append(settings, "synchronous_standby_names=standby", "synchronized_standby_slots=standby",
		"sync_replication_slots=on", "wal_retrieve_retry_interval=100ms")...)
	if err != nil {
		return nil, err
	}
	second, err := first.StartStandby(first.Port)
	if err != nil {
		first.Close()
		return nil, err
	}
	first.settings = append(first.settings, following(second.Port)...)
	return &PostgresPair{Servers: [2]*Postgres{first, second}}, nil
}

// Primary is the server that takes writes.
func (p *PostgresPair) Primary() *Postgres { return p.Servers[p.primary.Load()] }

func (p *PostgresPair) standby() *Postgres { return p.Servers[1-p.primary.Load()] }

// ReadyToFailOver returns nil if the standby is following, and has a lasting copy of each of so many logical slots.
func (p *PostgresPair) ReadyToFailOver(slots int) error {
	// A slot's copy lasts only once the slot has passed such a snapshot.
	err := Exec(p.Primary().URL("postgres"), `SELECT pg_log_standby_snapshot();
		DO $$ BEGIN ASSERT EXISTS (SELECT FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'), 'no standby is following'; END $$`)
	if err != nil {
		return err
	}
	return Exec(p.standby().URL("postgres"), fmt.Sprintf(`DO $$ BEGIN
		ASSERT (SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary AND invalidation_reason IS NULL) = %d, 'the standby lacks a slot'; END $$`, slots))
}

// FailOver crashes the primary, promotes the standby, and makes the old primary a copy of it. Commits wait for that copy.
func (p *PostgresPair) FailOver() error {
	old, promoted := p.Primary(), p.standby()
	old.Crash()
	if err := promoted.Promote(); err != nil {
		return err
	}
	p.primary.Store(1 - p.primary.Load())
	if err := os.RemoveAll(filepath.Join(old.box.dir, "data")); err != nil {
		return err
	}
	if err := runToEnd(old.box.command(filepath.Join(old.bin, "pg_basebackup"), append(promoted.backupArguments(), "-D", "data")...)); err != nil {
		return err
	}
	return old.Start()
}

// SaveLogs copies the log of every run of each server into dir.
func (p *PostgresPair) SaveLogs(dir string) error {
	for i, server := range p.Servers {
		if err := saveLogs(server.box.dir, filepath.Join(dir, fmt.Sprintf("postgres-%d.log", i))); err != nil {
			return err
		}
	}
	return nil
}

// Close ends both servers and removes their files.
func (p *PostgresPair) Close() {
	for _, server := range p.Servers {
		server.Close()
	}
}
