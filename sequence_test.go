package relay

import (
	"bytes"
	"testing"
)

func TestSequenceSortsByGenerationPhaseAndPosition(t *testing.T) {
	sequences := [][]byte{
		AppendSequence(nil, 1, PhaseBackfill, 1<<63, 0),
		AppendSequence(nil, 1, PhaseStream, 9, 1<<31),
		AppendSequence(nil, 1, PhaseStream, 10, 0),
		AppendSequence(nil, 1, PhaseStream, 256, 0),
		AppendSequence(nil, 1<<31, PhaseBackfill, 0, 0),
	}
	for i, sequence := range sequences {
		if len(sequence) != SequenceSize || i > 0 && bytes.Compare(sequences[i-1], sequence) >= 0 {
			t.Errorf("sequence %d is %s", i, sequence)
		}
	}
}
