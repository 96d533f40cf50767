package ordering

import "testing"

func TestRingShrinksAroundWhatIsLeft(t *testing.T) {
	const pushed, left = 100_000, 700
	var r ring
	for index := range uint64(pushed) {
		r.push(entry{aggregate: index})
	}
	r.start = pushed - left
	if r.shrink(); len(r.slots) > 8*left {
		t.Errorf("%d entries keep %d slots", left, len(r.slots))
	}
	for index := r.start; index < r.end; index++ {
		if got := r.at(index).aggregate; got != index {
			t.Fatalf("entry %d is now %d", index, got)
		}
	}
}
