package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/droplog"
	"github.com/relay/relay/internal/route"
)

// recordReach says which of a route's skips, dead letters and expiries may have no record.
type recordReach struct {
	coverage droplog.Coverage
	// silent says why the route may be dropping events without records even now, or is empty.
	silent         string
	skips, letters droplog.Loss
}

// recordLimit is a reason for which a record may be absent.
type recordLimit struct {
	text string
	// The limit does not apply to an event after the position, or to one that was written after the time. Each may be zero.
	position relay.Position
	until    time.Time
}

// readRecords visits the skips, and then the dead letters and expiries. The route must be loaded.
func (r *storedRoute) readRecords(ctx context.Context, visit func(droplog.Record) error) (reach recordReach, err error) {
	coverage, found := droplog.CoverageIn(r.record.Notes)
	reach.coverage = coverage
	// A leader that writes records notes its name first, so only one that writes none can have left another name.
	reporter := route.ReportIn(r.record.Notes).Holder
	switch {
	case !found && r.record.Position != "":
		reach.silent = "the route has only been run by a release that keeps no records"
	case found && (coverage.Target || r.config.DeadLetter != nil) && reporter != "" && reporter != coverage.Holder && reporter != coverage.Reporter:
		reach.silent = fmt.Sprintf("the route's last leader, %.200s, has a release that keeps no records", reporter)
	}
	read := func(log droplog.Log, loss *droplog.Loss) error {
		return r.withStore(log.Key(r.config.Key), func(store relay.Store) (err error) {
			*loss, err = droplog.Read(ctx, store, visit)
			return err
		})
	}
	if err := read(droplog.Skips, &reach.skips); err != nil {
		return reach, err
	}
	return reach, read(droplog.Letters, &reach.letters)
}

func (r recordReach) limits() (limits []recordLimit) {
	if r.silent != "" {
		limits = append(limits, recordLimit{text: r.silent})
	}
	if since := r.coverage.Since; !since.IsZero() {
		text := "the route's records are complete only from " + since.Format(time.RFC3339) + " on"
		limits = append(limits, recordLimit{text: text, position: r.coverage.From, until: since})
	}
	addLoss := func(what string, loss droplog.Loss) {
		if loss.Damage != nil {
			limits = append(limits, recordLimit{text: "relay " + loss.Damage.Error()})
		}
		if !loss.Until.IsZero() {
			text := fmt.Sprintf("relay keeps %d records of %s, and has dropped some up to %s", droplog.Kept, what, loss.Until.Format(time.RFC3339))
			limits = append(limits, recordLimit{text: text, until: loss.Until})
		}
	}
	addLoss("skips", r.skips)
	addLoss("dead letters and expiries", r.letters)
	return limits
}

// dropLogs removes the records of the route or the replay that has the key.
func (r *storedRoute) dropLogs(ctx context.Context, key string) error {
	for _, log := range droplog.Logs {
		if err := r.withStore(log.Key(key), func(store relay.Store) error { return droplog.Drop(ctx, store) }); err != nil {
			return err
		}
	}
	return nil
}
