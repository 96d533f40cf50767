// Package capture turns the stream's changes into events. It has a Decoder for each value of the key "capture".
package capture

import (
	"context"
	"fmt"
	"log/slog"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/wal/columns"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// Decoder is for one goroutine.
type Decoder interface {
	// Describe takes a Relation message, which gives the columns of the table's changes that follow.
	Describe(ctx context.Context, relation *pgoutput.Relation, at position.Place) error
	// Decode appends the events of a change. It is called again with the same change if those events did not fit in a batch.
	Decode(ctx context.Context, events []*relay.Event, change *pgoutput.Message, at position.Place) ([]*relay.Event, error)
}

// Options are what the decoders of table rows need from their reader.
type Options struct {
	Conn    *server.Conn
	Catalog *changes.Catalog
	// Tables are the position's. A decoder stores there what it learns of their definitions.
	Tables *position.TableEditor
	// TypeNames has the stream's Type messages, by OID.
	TypeNames map[uint32]pgoutput.TypeName
	// CaughtUp reports whether the stream has passed all that was committed before the reader was opened.
	CaughtUp func() bool
	// Replay is set for a replay, which has no slot of its own to keep a stub's change.
	Replay  bool
	Changes relay.ChangeOptions
	Log     *slog.Logger
}

// leaveInWAL drops a stub's partial copy, so that the stub is parked with a Ref to its change and can be read again under another config.
func (o *Options) leaveInWAL(stub *relay.Event) {
	if !o.Replay {
		stub.Payload = nil
	}
}

// resolveRelation returns a relation's columns with their types, and stores those types with the table.
// It also returns the table's definition today, which has no attributes if the table has been dropped.
func (o *Options) resolveRelation(
	ctx context.Context, relation *pgoutput.Relation, stored *position.Table,
) (past []rowchange.Column, today changes.Definition, err error) {
	definitions, err := o.Catalog.Definitions(ctx, []uint32{relation.ID})
	if err != nil {
		return nil, today, err
	}
	today = definitions[relation.ID]
	pastTypes := make([]uint32, len(relation.Columns))
	for i, column := range relation.Columns {
		pastTypes[i] = column.Type
	}
	presentTypes := columns.Types(today)
	allTypes := slices.Concat(pastTypes, presentTypes)
	types, err := o.Catalog.PastTypes(ctx, allTypes, stored.Types, o.TypeNames)
	if err != nil {
		return nil, today, err
	}
	for i, column := range relation.Columns {
		past = append(past, rowchange.Column{Name: column.Name, Type: types[i], Key: column.Identity && !relation.FullIdentity})
	}
	if o.CaughtUp() && slices.Equal(pastTypes, presentTypes) {
		stored.Types = nil // No change that is yet to be read has another type.
	}
	stored.Types = o.Catalog.WithTypes(stored.Types, allTypes)
	return past, today, nil
}

func undescribedError(change *pgoutput.Message) error {
	return fmt.Errorf("the server sent a row that does not fit its description of table %d", change.Table)
}
