package main

import (
	"context"
	"encoding/binary"
	"log"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/twmb/franz-go/pkg/kgo"
)

// stream confirms nothing, so its slot can be read again.
func stream(ctx context.Context, produce func(*kgo.Record)) {
	conn, err := pgconn.Connect(ctx, *url+"&replication=database&wal_sender_timeout=0")
	check(err)
	hijacked, err := conn.Hijack()
	check(err)
	hijacked.Frontend.Send(&pgproto3.Query{String: "START_REPLICATION SLOT " + *slot + " LOGICAL 0/0 (proto_version '1', publication_names '" + *slot + "')"})
	check(hijacked.Frontend.Flush())

	buffer := make([]byte, 1<<20)
	var pending []byte
	for {
		kept := copy(buffer, pending)
		size, err := hijacked.Conn.Read(buffer[kept:])
		check(err)
		for pending = buffer[:kept+size]; len(pending) >= 5 && len(pending) > int(binary.BigEndian.Uint32(pending[1:])); {
			message := pending[:1+binary.BigEndian.Uint32(pending[1:])]
			pending = pending[len(message):]
			const headers = 5 + 25
			if message[0] == 'E' {
				log.Fatalf("%q", message)
			} else if message[0] == 'd' && message[5] == 'w' && message[headers] == 'I' {
				produce(insertRecord(message[headers+8:]))
			}
		}
		if *events > 0 && size < len(buffer)/8 {
			time.Sleep(time.Millisecond)
		}
	}
}

// insertRecord takes the columns of the outbox that `relay init` makes.
func insertRecord(tuple []byte) *kgo.Record {
	var columns [9][]byte
	for i := range columns {
		if isText := tuple[0] == 't'; isText {
			end := 5 + binary.BigEndian.Uint32(tuple[1:])
			columns[i], tuple = tuple[5:end], tuple[end:]
		} else {
			tuple = tuple[1:]
		}
	}
	return newRecord([][]byte{columns[0], columns[3], columns[5], columns[1], columns[2], columns[4], columns[7]})
}
