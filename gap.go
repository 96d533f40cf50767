package relay

import (
	"errors"
	"fmt"
	"strings"
)

// ErrGap matches every *GapError in errors.Is.
var ErrGap = errors.New("gap")

// GapError means that a source's history does not follow on from a position, so
// that events may be missing. Only an operator may move a route past a gap.
type GapError struct {
	// Reason says what is missing, and why.
	Reason error
	// Sticky is set if the evidence will not last, as when a counter that fell back catches
	// up again. The route stores such a gap, so that only a reset clears it.
	Sticky bool
	// RowsRemoved is set if rows were deleted before they were read. Such a gap casts no
	// doubt on the checkpoint or on the rows that are left; see Removals.
	RowsRemoved bool
}

// RowsRemovedText begins the stored form of a gap with RowsRemoved. It is part of the stored format.
const RowsRemovedText = "rows left the outbox"

// Gapf returns a *GapError whose reason is formatted as by fmt.Errorf.
func Gapf(format string, arguments ...any) error {
	return &GapError{Reason: fmt.Errorf(format, arguments...)}
}

// StickyGapf is Gapf for a Sticky gap.
func StickyGapf(format string, arguments ...any) error {
	return &GapError{Reason: fmt.Errorf(format, arguments...), Sticky: true}
}

// RowsRemovedf is Gapf for a gap with RowsRemoved.
func RowsRemovedf(format string, arguments ...any) error {
	return &GapError{Reason: fmt.Errorf(format, arguments...), Sticky: true, RowsRemoved: true}
}

// GapOf returns the gap that an error wraps, or the zero value if it wraps none.
func GapOf(err error) GapError {
	if gap, found := errors.AsType[*GapError](err); found {
		return *gap
	}
	return GapError{}
}

func (e *GapError) Error() string { return "gap: " + e.Stored() }

// Unwrap returns the reason.
func (e *GapError) Unwrap() error { return e.Reason }

// Is makes the error match ErrGap.
func (e *GapError) Is(target error) bool { return target == ErrGap }

// Stored is the gap's form in Checkpoint.Gap.
func (e GapError) Stored() string {
	if e.RowsRemoved {
		return RowsRemovedText + ": " + e.Reason.Error()
	}
	return e.Reason.Error()
}

// StoredGap returns the checkpoint's gap as a *GapError, or nil if the checkpoint has none.
func (c Checkpoint) StoredGap() error {
	if c.Gap == "" {
		return nil
	}
	reason, rowsRemoved := strings.CutPrefix(c.Gap, RowsRemovedText+": ")
	return &GapError{Reason: errors.New(reason), RowsRemoved: rowsRemoved}
}

// CanAccept reports whether the route can carry on from its checkpoint after this gap.
func (f SourceFeatures) CanAccept(gap error) bool { return f.Removals != nil && GapOf(gap).RowsRemoved }

// GapResets names the commands that accept this gap.
func (f SourceFeatures) GapResets(route string, gap error) string {
	if f.CanAccept(gap) {
		return "`relay checkpoint reset " + route + " --to checkpoint --yes` to carry on with the rows that are left"
	}
	resets := "`relay checkpoint reset " + route + " --to earliest --yes` to send all that the source still has"
	if f.ConsumedBy != "" {
		return resets
	}
	return resets + ", or `--to latest` to skip that"
}
