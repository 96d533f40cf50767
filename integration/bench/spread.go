package main

import (
	"fmt"
	"slices"
)

// spread is one figure from each of several runs.
type spread []float64

func (s spread) median() float64 { return slices.Sorted(slices.Values(s))[len(s)/2] }

// show gives the median, then the least and the greatest.
func (s spread) show(decimals int) string {
	return fmt.Sprintf("%.[1]*[2]f (%.[1]*[3]f-%.[1]*[4]f)", decimals, s.median(), slices.Min(s), slices.Max(s))
}
