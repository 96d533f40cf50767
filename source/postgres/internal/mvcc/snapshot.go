// Package mvcc computes with Postgres snapshots, which say which transactions had ended at some moment.
package mvcc

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Everything is a snapshot that sees every transaction.
const Everything = "9223372036854775807:9223372036854775807:"

// NextXIDSQL is the first transaction id that the server has not issued. A snapshot's xmax can be lower.
const NextXIDSQL = `(SELECT x::text::bigint + age(x::xid) FROM pg_snapshot_xmax(pg_current_snapshot()) x)`

// Snapshot is a pg_snapshot: which transactions had ended at some moment.
type Snapshot struct {
	// Every transaction below Xmin had ended, and none from Xmax on.
	Xmin, Xmax uint64
	// Open lists those in between that had not, in ascending order.
	Open []uint64
}

// ParseSnapshot reads "xmin:xmax:xip,xip".
func ParseSnapshot(text string) (Snapshot, error) {
	damaged := fmt.Errorf("%q is not a snapshot", text)
	fields := strings.Split(text, ":")
	if len(fields) != 3 {
		return Snapshot{}, damaged
	}
	texts := fields[:2]
	if open := fields[2]; open != "" {
		texts = append(texts, strings.Split(open, ",")...)
	}
	ids := make([]uint64, len(texts))
	for i := range texts {
		var err error
		if ids[i], err = strconv.ParseUint(texts[i], 10, 64); err != nil {
			return Snapshot{}, damaged
		}
	}
	if ids[0] > ids[1] || !slices.IsSorted(ids[2:]) {
		return Snapshot{}, damaged
	}
	return Snapshot{Xmin: ids[0], Xmax: ids[1], Open: ids[2:]}, nil
}

func (s Snapshot) String() string {
	open := make([]string, len(s.Open))
	for i, txid := range s.Open {
		open[i] = strconv.FormatUint(txid, 10)
	}
	return fmt.Sprintf("%d:%d:%s", s.Xmin, s.Xmax, strings.Join(open, ","))
}

// Sees reports whether the transaction had ended.
func (s Snapshot) Sees(txid uint64) bool {
	_, open := slices.BinarySearch(s.Open, txid)
	return txid < s.Xmax && !open
}

// Covers reports whether s sees every transaction that other does.
func (s Snapshot) Covers(other Snapshot) bool {
	return s.Xmax >= other.Xmax && !slices.ContainsFunc(s.Open, other.Sees)
}

// Covers is Snapshot.Covers for two snapshots as text. It is false if either is empty or damaged.
func Covers(snapshot, other string) bool {
	first, err := ParseSnapshot(snapshot)
	second, otherErr := ParseSnapshot(other)
	return err == nil && otherErr == nil && first.Covers(second)
}

// Widen returns the full id of a transaction of which the WAL gives only the low half. It must be within 2^31 of the snapshot.
func (s Snapshot) Widen(low uint32) uint64 { return s.Xmax + uint64(int32(low-uint32(s.Xmax))) }

// Union returns a snapshot that sees the transactions that either one sees.
func (s Snapshot) Union(other Snapshot) Snapshot {
	if other.Xmax > s.Xmax {
		s, other = other, s
	}
	return snapshotOf(s.Xmax, slices.DeleteFunc(slices.Clone(s.Open), other.Sees))
}

// With returns a snapshot that sees these transactions too.
func (s Snapshot) With(txids []uint64) Snapshot {
	txids = slices.Sorted(slices.Values(txids))
	xmax := s.Xmax
	open := slices.Clone(s.Open)
	for ; len(txids) > 0 && xmax <= txids[len(txids)-1]; xmax++ {
		open = append(open, xmax)
	}
	return snapshotOf(xmax, slices.DeleteFunc(open, func(txid uint64) bool {
		_, added := slices.BinarySearch(txids, txid)
		return added
	}))
}

func snapshotOf(xmax uint64, open []uint64) Snapshot {
	if len(open) == 0 {
		return Snapshot{Xmin: xmax, Xmax: xmax}
	}
	return Snapshot{Xmin: open[0], Xmax: xmax, Open: open}
}
