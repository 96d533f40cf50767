package testbed

import (
	"os"
	"path/filepath"
	"strconv"
)

// UpgradeTo18 stops the server, runs pg_upgrade, and starts version 18 on the same port.
func (p *Postgres) UpgradeTo18() error {
	bin, err := newestPostgresBin()
	if err != nil {
		return err
	}
	if err := Require(filepath.Join(bin, "pg_upgrade")); err != nil {
		return err
	}
	// pg_upgrade needs the same setting in both clusters, and version 18 changed the default.
	checksums := "--data-checksums"
	if Exec(p.URL("postgres"), "DO $$ BEGIN ASSERT current_setting('data_checksums') = 'off'; END $$") == nil {
		checksums = "--no-data-checksums"
	}
	p.Stop()
	if err := os.Rename(filepath.Join(p.box.dir, "data"), filepath.Join(p.box.dir, "old")); err != nil {
		return err
	}
	if err := runToEnd(p.box.command(filepath.Join(bin, "initdb"), "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync", checksums, "-D", "data")); err != nil {
		return err
	}
	// Its own servers listen only on a socket in the sandbox.
	port := strconv.Itoa(p.Port)
	err = runToEnd(p.box.command(filepath.Join(bin, "pg_upgrade"), "-U", "postgres", "-b", p.bin, "-B", bin, "-d", "old", "-D", "data",
		"-p", port, "-P", port, "--socketdir", p.box.dir, "--link", "--no-sync", "-o", "-c fsync=off"))
	if err != nil {
		return err
	}
	p.bin = bin
	return p.Start()
}
