package checkup

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
)

func TestEncryptionIsJudgedByTheWorstThatTheURLAllows(t *testing.T) {
	for url, want := range map[string]relay.Level{
		"postgres://127.0.0.1/app?sslmode=disable":           relay.LevelOK,
		"host=/run/postgresql":                               relay.LevelOK,
		"postgres://db.invalid/app?sslmode=verify-full":      relay.LevelOK,
		"postgres://db.invalid/app?sslmode=verify-ca":        relay.LevelOK,
		"postgres://db.invalid/app?sslmode=require":          relay.LevelWarning,
		"postgres://localhost,db.invalid/app?sslmode=prefer": relay.LevelWarning,
	} {
		config, err := pgdb.ParseURL(url)
		if err != nil {
			t.Fatal(err)
		}
		var report relay.Report
		if encryption(&report, config); report.Findings()[0].Level != want {
			t.Errorf("%s: %v", url, report.Findings())
		}
	}
}
