// Package stream reads one replication slot, decodes its messages, and gives each change its place in the WAL.
//
// It knows nothing of routes, events or checkpoints, and it confirms nothing by itself.
package stream

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/replication"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// IdleWait is how long one read waits for the server.
const IdleWait = 100 * time.Millisecond

// MaxSilenceDoublings limits how often a reader doubles Options.Silence.
const MaxSilenceDoublings = 8

// Link is a connection that is replicating; see replication.Stream.
type Link interface {
	Next(ctx context.Context) (frame replication.Frame, found bool, err error)
	Fill(ctx context.Context, wait, behind time.Duration) error
	Await(ctx context.Context, wait time.Duration) error
	Confirm(lsn uint64)
	Abort()
	Close()
}

// Options say what a stream reads.
type Options struct {
	Slot string
	// Copy reads a temporary copy of the slot, which ends with the stream.
	Copy bool
	// From is where the stream begins. Postgres begins at the slot's confirmed position if that is later.
	From position.LSN
	// RequireFrom makes it a gap if a Copy is already past From.
	RequireFrom bool
	// Publications is a list with commas.
	Publications string
	// Messages asks for logical messages.
	Messages bool
	// UnindexedDeletes gives deletes no index. It is for an outbox, whose deletes only some streams have.
	UnindexedDeletes bool
	// Raw leaves text in the database's encoding if Postgres cannot be trusted to convert it.
	Raw bool
	// Generation is for each Place.
	Generation uint32
	// SenderTimeout is the connection's wal_sender_timeout.
	SenderTimeout time.Duration
	// Silence, Largest and Warn are as in replication.Options.
	Silence time.Duration
	Largest int
	Warn    func(string)
}

// Item is a decoded message or a keepalive. It lasts until Consume.
type Item struct {
	// Message is nil for a keepalive.
	Message *pgoutput.Message
	// End, in a keepalive, is the LSN up to which the server has decoded.
	End position.LSN
}

// Stream is for one goroutine, apart from the Link's Confirm and Abort.
type Stream struct {
	Link Link

	unindexedDeletes bool
	// transcoder is nil unless relay converts the stream's text to UTF-8.
	transcoder *pgquery.Transcoder

	message pgoutput.Message
	item    Item
	peeked  bool

	place         position.Place
	inTransaction bool
	// sent is the Frame.Sent of the latest change.
	sent int64
	// clockOffset is the least by which this host's clock was past a Begin's Frame.Sent. It is nil before the first Begin.
	clockOffset *time.Duration
}

// New decodes what arrives on a link.
func New(link Link, options Options) *Stream {
	return &Stream{Link: link, unindexedDeletes: options.UnindexedDeletes, place: position.Place{Generation: options.Generation}}
}

// Start connects and starts replicating. If the server refuses, the error comes from Peek.
func Start(ctx context.Context, conn *server.Conn, options Options) (*Stream, error) {
	replicating, err := pgdb.Connect(ctx, conn.Config.Connection.Replicating(options.SenderTimeout))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, conn.Timeout)
	defer cancel()
	raw := replicating.PgConn()
	name := options.Slot
	if options.Copy {
		if name, err = copySlot(ctx, raw, options); err != nil {
			return nil, errors.Join(err, raw.Close(ctx))
		}
	}
	// If the server converted the text, one bad character would end the stream at every attempt, and the slot could never pass it.
	encoding := raw.ParameterStatus("server_encoding")
	unconverted := pgquery.CanFailToConvert(encoding)
	if unconverted {
		if err := raw.Exec(ctx, "SET client_encoding = 'SQL_ASCII'").Close(); err != nil {
			return nil, errors.Join(err, raw.Close(ctx))
		}
	}
	command := fmt.Sprintf("START_REPLICATION SLOT %s LOGICAL %s (proto_version '1', publication_names '%s', messages '%t')",
		pgx.Identifier{name}.Sanitize(), options.From, options.Publications, options.Messages)
	link, err := replication.Start(ctx, raw, command, replication.Options{
		StatusEvery: min(options.SenderTimeout, conn.Timeout) / 4, Silence: options.Silence, Largest: options.Largest, Warn: options.Warn,
	})
	if err != nil {
		return nil, err
	}
	s := New(link, options)
	if unconverted && !options.Raw {
		s.transcoder = &pgquery.Transcoder{DB: conn.DB, Timeout: conn.Timeout, Encoding: encoding}
	}
	return s, nil
}

// copySlot returns the name of a copy that lasts as long as the connection.
func copySlot(ctx context.Context, conn *pgconn.PgConn, options Options) (string, error) {
	name := slot.TemporaryName()
	confirmed, err := slot.Copy(ctx, conn, options.Slot, name, true)
	if err == nil && options.RequireFrom && confirmed > options.From {
		return "", relay.Gapf("slot %s has moved on from %s to %s", options.Slot, options.From, confirmed)
	}
	return name, err
}

// Peek returns the next item, or nil if none has arrived. It returns the same item until Consume is called.
func (s *Stream) Peek(ctx context.Context) (*Item, error) {
	if s.peeked {
		return &s.item, nil
	}
	frame, arrived, err := s.Link.Next(ctx)
	if err != nil || !arrived {
		return nil, err
	}
	s.item = Item{End: position.LSN(frame.End)}
	if frame.Data != nil {
		if err := s.decode(ctx, frame); err != nil {
			return nil, err
		}
		s.item.Message = &s.message
	}
	s.peeked = true
	return &s.item, nil
}

// Wait is Peek, but waits for an item.
func (s *Stream) Wait(ctx context.Context) (*Item, error) {
	for {
		if item, err := s.Peek(ctx); item != nil || err != nil {
			return item, err
		}
		if err := s.Link.Fill(ctx, IdleWait, 0); err != nil {
			return nil, err
		}
	}
}

func (s *Stream) decode(ctx context.Context, frame replication.Frame) error {
	message := &s.message
	if err := message.Decode(frame.Data); err != nil {
		return err
	}
	switch {
	case message.Kind == pgoutput.Begin:
		s.place = position.Place{Generation: s.place.Generation, Commit: position.LSN(message.LSN), XID: message.XID, Time: message.Time}
		s.sent = frame.Sent
		if offset := time.Since(pgoutput.Time(frame.Sent)); s.clockOffset == nil || offset < *s.clockOffset {
			s.clockOffset = new(offset)
		}
	case IsChange(message):
		if !s.inTransaction {
			return errors.New("the server sent a change outside a transaction")
		}
		s.place.Record = position.LSN(frame.Start)
		s.sent = frame.Sent
	}
	if s.transcoder != nil {
		return s.transcode(ctx, message)
	}
	return nil
}

// IsChange reports whether a message is a row's change, a truncate, or a transactional logical message.
func IsChange(message *pgoutput.Message) bool {
	switch message.Kind {
	case pgoutput.Insert, pgoutput.Update, pgoutput.Delete, pgoutput.Truncate:
		return true
	default:
		return message.Kind == pgoutput.Logical && message.Transactional
	}
}

// Consume moves past the item that Peek returned.
func (s *Stream) Consume() {
	s.peeked = false
	switch message := s.item.Message; {
	case message == nil:
	case message.Kind == pgoutput.Begin:
		s.inTransaction = true
	case message.Kind == pgoutput.Commit:
		s.inTransaction = false
	case IsChange(message):
		s.place = s.place.Plus(s.indexesOf(message))
	}
}

// indexesOf returns how many indexes a change takes: the most events that any config makes of it. So no setting can
// shift an index. Stored positions, marks, ids and sequences all depend on these numbers.
func (s *Stream) indexesOf(change *pgoutput.Message) int {
	switch {
	case change.Kind == pgoutput.Delete && s.unindexedDeletes:
		return 0
	case change.Kind == pgoutput.Delete:
		return 2 // The delete and its tombstone.
	case change.Kind == pgoutput.Update && len(change.Old) > 0:
		return 3 // A change of key is a delete, its tombstone and an insert.
	}
	return max(1, len(change.Tables))
}

// Place is that of the item from Peek, if it is a change or a Begin. After Consume it is that of the transaction's next change.
func (s *Stream) Place() position.Place { return s.place }

// CommittedAt is the commit time of Place's transaction by this host's clock, which may differ from the server's.
func (s *Stream) CommittedAt() time.Time {
	if s.clockOffset == nil {
		return time.Time{}
	}
	return s.place.Time.Add(*s.clockOffset)
}

// InTransaction reports whether a Begin has been consumed, and its Commit has not.
func (s *Stream) InTransaction() bool { return s.inTransaction }

// HasPeeked reports whether an item waits for Consume.
func (s *Stream) HasPeeked() bool { return s.peeked }

// Fill waits up to IdleWait for more items. While the server is catching up, it waits a little longer, so that each read brings more.
func (s *Stream) Fill(ctx context.Context) error {
	const (
		catchingUpLag    = 20 * time.Millisecond
		largeTransaction = 1000
	)
	var behind time.Duration
	if lag := pgoutput.Time(s.sent).Sub(s.place.Time); lag > catchingUpLag || s.place.Index > largeTransaction {
		behind = max(lag, catchingUpLag)
	}
	return s.Link.Fill(ctx, IdleWait, behind)
}

// transcode converts a message's names and values to UTF-8.
func (s *Stream) transcode(ctx context.Context, message *pgoutput.Message) (err error) {
	for _, row := range [...][]relay.Value{message.Old, message.New} {
		for i := range row {
			if row[i].Text, err = s.transcoder.ToUTF8(ctx, row[i].Text); err != nil {
				return err
			}
		}
	}
	var names []*string
	switch message.Kind {
	case pgoutput.Describe:
		names = append(names, &message.Relation.Schema, &message.Relation.Name)
		for i := range message.Relation.Columns {
			names = append(names, &message.Relation.Columns[i].Name)
		}
	case pgoutput.Type:
		names = append(names, &message.TypeName.Schema, &message.TypeName.Name)
	default:
	}
	for _, name := range names {
		converted, err := s.transcoder.ToUTF8(ctx, []byte(*name))
		if err != nil {
			return err
		}
		*name = string(converted)
	}
	return nil
}

// IsUnreadable reports whether Postgres refused a slot or a publication as missing or unusable.
func IsUnreadable(err error) bool { return pgdb.Code(err) == "42704" || pgdb.Code(err) == "55000" }

// Explain turns the stream's errors that no retry can end into a gap or a misconfiguration.
func Explain(slotName string, err error) error {
	switch {
	case IsUnreadable(err):
		return relay.Gapf("slot %s cannot be read: it is gone or invalidated, or it has changes that are older than its publication: %w",
			slotName, err)
	case pgdb.Code(err) == "58P01":
		return relay.Gapf("slot %s needs WAL that was removed: %w", slotName, err)
	case pgdb.IsBadEncoding(err):
		return relay.Misconfigured.Wrap(
			fmt.Errorf("the WAL has text that cannot be sent as UTF-8: %w; repair the row, drop slot %s, and accept that gap", err, slotName))
	}
	return err
}
