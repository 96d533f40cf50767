package relay

import (
	"errors"
	"slices"
)

// Survey adds up what the pipelines of one config need, before anything is created.
// Its zero value is ready for use, by one goroutine.
type Survey struct {
	demands []Demand
	planned map[string]bool
	// Advice is for the operator, once all has been created.
	Advice []string
}

// Demand is one pipeline's share of something that several may need, such as a server's replication slots.
type Demand struct {
	// Resource is the same for all that need the same thing.
	Resource string
	Wanted   int
	// Check is given what all pipelines want together, and returns an error if that is too much. It may be nil.
	Check func(wanted int) error
}

// Advise adds each text to Advice unless it is there.
func (s *Survey) Advise(texts ...string) {
	for _, text := range texts {
		if !slices.Contains(s.Advice, text) {
			s.Advice = append(s.Advice, text)
		}
	}
}

// Add records a demand.
func (s *Survey) Add(demand Demand) { s.demands = append(s.demands, demand) }

// Shortages returns at most one error for each resource.
func (s *Survey) Shortages() error {
	wanted := map[string]int{}
	for _, demand := range s.demands {
		wanted[demand.Resource] += demand.Wanted
	}
	var shortages []error
	refused := map[string]bool{}
	for _, demand := range s.demands {
		if demand.Check == nil || refused[demand.Resource] {
			continue
		}
		if err := demand.Check(wanted[demand.Resource]); err != nil {
			shortages = append(shortages, err)
			refused[demand.Resource] = true
		}
	}
	return errors.Join(shortages...)
}

// Plan records that a pipeline will create a resource, which a later pipeline may need.
func (s *Survey) Plan(resource string) {
	if s.planned == nil {
		s.planned = map[string]bool{}
	}
	s.planned[resource] = true
}

// Planned reports whether an earlier pipeline will create the resource.
func (s *Survey) Planned(resource string) bool { return s.planned[resource] }
