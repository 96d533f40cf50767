package wal

import (
	"context"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// sendUnconverted has the server send text in the database's encoding if converting it could fail, and then returns that encoding.
// One bad character would otherwise end the stream at every attempt, and the slot could never pass it.
func sendUnconverted(ctx context.Context, conn *pgconn.PgConn) (encoding string, err error) {
	if encoding = conn.ParameterStatus("server_encoding"); !outbox.CanFailToConvert(encoding) {
		return "", nil
	}
	return encoding, conn.Exec(ctx, "SET client_encoding = 'SQL_ASCII'").Close()
}

// chooseEncoding prepares a connection for streaming, and the reader for what it will send.
func (r *reader) chooseEncoding(ctx context.Context, conn *pgconn.PgConn) error {
	encoding, err := sendUnconverted(ctx, conn)
	if encoding != "" {
		r.transcoder = &outbox.Transcoder{DB: r.db, Timeout: r.source.Timeout, Encoding: encoding}
	}
	return err
}

// transcode converts a message's names and values to UTF-8, if the server did not.
func (r *reader) transcode(ctx context.Context, message *pgoutput.Message) (err error) {
	if r.transcoder == nil {
		return nil
	}
	for _, row := range [...][]pgoutput.Value{message.Old, message.New} {
		for i := range row {
			if row[i].Text, err = r.transcoder.ToUTF8(ctx, row[i].Text); err != nil {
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
		converted, err := r.transcoder.ToUTF8(ctx, []byte(*name))
		if err != nil {
			return err
		}
		*name = string(converted)
	}
	return nil
}
