package main

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/relay/relay/integration/testbed"
)

const mebibyte = 1 << 20

// usage is what a process holds. Nearly all of its files are connections.
type usage struct{ goroutines, files, heap, resident float64 }

func (u usage) String() string {
	return fmt.Sprintf("%.0f goroutines, %.0f open files, %.1f MiB of heap, %.0f MiB resident", u.goroutines, u.files, u.heap/mebibyte, u.resident/mebibyte)
}

// grownFrom allows for the connections and buffers that come with use. The allowance
// does not rise with the number of faults, so a longer run shows a smaller leak.
// The resident size is not judged, as Go gives memory back only slowly.
func (u usage) grownFrom(baseline usage) error {
	if u.goroutines > baseline.goroutines+30 || u.files > baseline.files+15 || u.heap > baseline.heap+8*mebibyte {
		return fmt.Errorf("a leak: it holds %s, and before any fault it held %s", u, baseline)
	}
	return nil
}

// measure takes the least of each figure over two garbage collections, which leaves out what is only passing.
// While that is more than the baseline allows it goes on, since an idle connection takes time to close.
func (i *instance) measure(ctx context.Context, baseline *usage) (usage, error) {
	const collections = "go_gc_duration_seconds_count"
	least := usage{math.Inf(1), math.Inf(1), math.Inf(1), math.Inf(1)}
	first, err := testbed.Metric(i.port, collections)
	if err != nil {
		return least, err
	}
	err = await(ctx, "the "+i.name+" is back to its size", func() error {
		for name, figure := range map[string]*float64{
			"go_goroutines": &least.goroutines, "process_open_fds": &least.files,
			"go_memstats_heap_alloc_bytes": &least.heap, "process_resident_memory_bytes": &least.resident,
		} {
			value, err := testbed.Metric(i.port, name)
			if err != nil {
				return err
			}
			*figure = min(*figure, value)
		}
		switch count, err := testbed.Metric(i.port, collections); {
		case err != nil:
			return err
		case count < first+2:
			return errors.New("it has not collected its garbage")
		case baseline != nil:
			return least.grownFrom(*baseline)
		}
		return nil
	})
	return least, err
}
