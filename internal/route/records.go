package route

import (
	"context"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/delivery"
	"github.com/relay/relay/internal/droplog"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

// records is a session's part in the route's droplog.
type records struct {
	// letters is nil for a route that makes no dead letters, or has no Stores.
	letters   *droplog.Queue
	coverage  droplog.Coverage
	columnsID string
}

// ColumnsID changes with the settings that keep columns from being sent. It is empty if there are none. It has no secret.
func (c *Config) ColumnsID() string {
	features := c.Source.Features()
	if features.HidesColumns {
		return features.MappingID + c.Identity.Content
	}
	return features.MappingID
}

// openRecords must precede the first renewal, and the function that it returns must follow the last.
func (s *session) openRecords() (closeLog func()) {
	c := s.config
	s.records.coverage = droplog.Term{
		Lease: s.lease.Lease(), Notes: s.lease.Notes(), Position: s.stored.Position,
		Reporter: ReportIn(s.lease.Notes()).Holder, Target: c.DeadLetter != nil,
	}.Coverage(time.Now())
	if c.Stores == nil || c.DeadLetter == nil {
		return func() {}
	}
	store, closeLog := state.Beside(c.Store, droplog.Letters.Key(c.Key), c.Stores)
	s.records.letters = &droplog.Queue{Writer: droplog.NewWriter(store)}
	s.records.columnsID = c.ColumnsID()
	s.lease.Require(s.records.letters)
	return closeLog
}

// noteCoverage notes that this term's leader writes records.
func (s *session) noteCoverage(ctx context.Context) error {
	if s.config.Stores == nil {
		return nil
	}
	return s.lease.SetNote(ctx, droplog.CoverageNote, s.records.coverage.Encode())
}

// noteStart notes where a route that leaves out all earlier events begins.
func (s *session) noteStart(ctx context.Context, position relay.Position) error {
	s.records.coverage.Start = droplog.ShortPosition(position)
	return s.noteCoverage(ctx)
}

// recordLetter takes a letter that the target has accepted. The record is stored before any checkpoint that is offered later.
func (s *session) recordLetter(letter *delivery.Letter) {
	if s.records.letters == nil {
		return
	}
	record := droplog.Of(droplog.DeadLettered, letter.Action.Item.Event)
	if letter.Action.Kind == ordering.Expire {
		record.Kind = droplog.Expired
	}
	record.By = s.route.host.Holder
	record.At = time.Now().UTC()
	record.Reason = droplog.Abridge(letter.Reason.Error())
	record.Target = s.config.DeadLetter.Name
	record.Config = s.records.columnsID
	s.records.letters.Add(record)
}
