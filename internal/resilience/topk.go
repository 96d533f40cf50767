package resilience

import (
	"cmp"
	"slices"
)

const sketchSize = 64

// TopK finds the heaviest keys of a stream in fixed memory (the Misra-Gries
// summary). No weight is overstated, or understated by more than a 65th of the total.
type TopK[Key comparable] struct {
	weights map[Key]float64
	total   float64
}

// Heavy is a key and its part of the whole.
type Heavy[Key comparable] struct {
	Key   Key
	Share float64
}

// Add counts a weight. A key that stays goes through keep, which may copy it out of a larger buffer.
func (t *TopK[Key]) Add(key Key, weight float64, keep func(Key) Key) {
	t.total += weight
	if t.weights == nil {
		t.weights = make(map[Key]float64, sketchSize)
	}
	if _, known := t.weights[key]; !known && len(t.weights) == sketchSize {
		least := weight
		for _, other := range t.weights {
			least = min(least, other)
		}
		for other := range t.weights {
			t.weights[other] -= least
			if t.weights[other] <= 0 {
				delete(t.weights, other)
			}
		}
		weight -= least
	}
	if weight > 0 {
		// Assigning replaces the map's copy of the key, too.
		t.weights[keep(key)] += weight
	}
}

// Fade halves every weight, so that the past counts for less. What is left of less than one is forgotten.
func (t *TopK[Key]) Fade() {
	t.total /= 2
	for key := range t.weights {
		t.weights[key] /= 2
		if t.weights[key] < 1 {
			delete(t.weights, key)
		}
	}
}

// Top returns up to so many keys, the heaviest first.
func (t *TopK[Key]) Top(count int) []Heavy[Key] {
	var top []Heavy[Key]
	for key, weight := range t.weights {
		top = append(top, Heavy[Key]{key, weight / t.total})
	}
	slices.SortFunc(top, func(a, b Heavy[Key]) int { return cmp.Compare(b.Share, a.Share) })
	return top[:min(count, len(top))]
}
