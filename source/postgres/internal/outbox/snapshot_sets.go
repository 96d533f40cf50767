package outbox

import "slices"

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
	xmax, open := s.Xmax, slices.Clone(s.Open)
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
