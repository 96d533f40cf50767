package relay

// Phase is the part of a sequence that puts a backfill before the stream that follows it.
type Phase byte

// Polling has no backfill: all its events are in PhaseStream.
const (
	PhaseBackfill Phase = '0'
	PhaseStream   Phase = '1'
)

// SequenceSize is the length of what AppendSequence appends.
const SequenceSize = 8 + 2 + 1 + 16 + 8

// AppendSequence appends "GENERATION-PHASE-POSITION" in fixed-width hex. The
// position is a number and an index under it, for sources that need one.
func AppendSequence(buffer []byte, generation uint32, phase Phase, position uint64, index uint32) []byte {
	buffer = appendHex(buffer, uint64(generation), 8)
	buffer = append(buffer, '-', byte(phase), '-')
	return appendHex(appendHex(buffer, position, 16), uint64(index), 8)
}

func appendHex(buffer []byte, value uint64, digits int) []byte {
	for shift := 4 * (digits - 1); shift >= 0; shift -= 4 {
		buffer = append(buffer, "0123456789abcdef"[value>>shift&0xf])
	}
	return buffer
}
