package history

import (
	"strings"
	"testing"
)

func TestCheck(t *testing.T) {
	committed := []Event{{"a1", "a", 1}, {"a2", "a", 2}, {"a3", "a", 3}, {"b1", "b", 1}}
	type counts struct{ lost, phantom, outOfOrder, badSequence, repeated int }
	// A delivery is written "ID" or "ID/AGGREGATE/SEQUENCE".
	for deliveries, want := range map[string]counts{
		"a1 a2 a3 b1":             {},
		"b1 a1 a2 a3":             {},
		"a1 a2 a1 a2 a3 b1":       {repeated: 2},
		"":                        {lost: 4},
		"a1 a3 b1":                {lost: 1},
		"a1 a2 a3":                {lost: 1},
		"a1 a2 a3 b1 c1":          {phantom: 1},
		"a1 a2 a3 b1/a/1":         {phantom: 1, lost: 1},
		"a2 a1 a3 b1":             {outOfOrder: 1},
		"a3 a1 a2 a3 b1":          {outOfOrder: 2, repeated: 1},
		"a1 a2/a/1 a3 b1":         {badSequence: 1},
		"a1/a/ a2 a3 b1":          {badSequence: 1},
		"a1 a2 a3 b1 a1/a/7":      {badSequence: 1, repeated: 1},
		"a1 a1 a1 a1 b1 b1 b1 b1": {lost: 2, repeated: 6},
	} {
		var delivered []Delivery
		for text := range strings.FieldsSeq(deliveries) {
			parts := append(strings.Split(text, "/"), text[:1], text[1:])
			delivered = append(delivered, Delivery{parts[0], parts[1], parts[2]})
		}
		report := Check(committed, delivered)
		if got := (counts{report.Lost, report.Phantom, report.OutOfOrder, report.BadSequence, report.Repeated}); got != want {
			t.Errorf("%q: got %+v, want %+v", deliveries, got, want)
		}
		if sound := want == (counts{repeated: want.repeated}); (report.Err() == nil) != sound {
			t.Errorf("%q: Err() = %v", deliveries, report.Err())
		}
	}
	if Check(nil, nil).Err() == nil {
		t.Error("an empty history passed")
	}
}
