package audit

import (
	"bufio"
	"container/heap"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"
)

// row is what a sorter sorts: by its first number, then by its second, and so on.
type row [6]uint64

const rowBytes = 6 * 8

func compareRows(a, b row) int { return slices.Compare(a[:], b[:]) }

// tempFile has no name, so that it goes with the process however that ends.
type tempFile struct {
	file   *os.File
	writer *bufio.Writer
	size   int64
}

func newTempFile() (*tempFile, error) {
	file, err := os.CreateTemp("", "relay-verify-")
	if err != nil {
		return nil, err
	}
	return &tempFile{file: file, writer: bufio.NewWriterSize(file, 64<<10)}, os.Remove(file.Name())
}

// append returns where the data begins. The writer's Flush reports any error.
func (f *tempFile) append(data []byte) int64 {
	offset := f.size
	_, _ = f.writer.Write(data)
	f.size += int64(len(data))
	return offset
}

// sorter is an external merge sort. It keeps at most runLength rows in memory.
type sorter struct {
	runLength int
	pending   []row
	disk      *tempFile
	// runEnds has the offset at which each sorted run ends.
	runEnds []int64
}

func (s *sorter) add(r row) error {
	s.pending = append(s.pending, r)
	if len(s.pending) < s.runLength {
		return nil
	}
	return s.spill()
}

// spill writes the pending rows as one sorted run.
func (s *sorter) spill() (err error) {
	if s.disk == nil {
		if s.disk, err = newTempFile(); err != nil {
			return err
		}
	}
	slices.SortFunc(s.pending, compareRows)
	var encoded [rowBytes]byte
	for _, r := range s.pending {
		for i, number := range r {
			binary.LittleEndian.PutUint64(encoded[8*i:], number)
		}
		s.disk.append(encoded[:])
	}
	s.pending = s.pending[:0]
	s.runEnds = append(s.runEnds, s.disk.size)
	return s.disk.writer.Flush()
}

func (s *sorter) close() {
	s.pending = nil
	if s.disk != nil {
		_ = s.disk.file.Close()
	}
}

// each visits the rows in order, and closes the sorter.
func (s *sorter) each(visit func(row) error) error {
	defer s.close()
	if err := s.spill(); err != nil {
		return err
	}
	s.pending = nil
	runs, err := s.openRuns()
	if err != nil {
		return err
	}
	for len(runs) > 0 {
		if err := visit(runs[0].head); err != nil {
			return err
		}
		switch err := runs[0].advance(); {
		case err == nil:
			heap.Fix(&runs, 0)
		case errors.Is(err, io.EOF):
			heap.Pop(&runs)
		default:
			return err
		}
	}
	return nil
}

func (s *sorter) openRuns() (runHeap, error) {
	bufferSize := max(rowBytes, (4<<20)/len(s.runEnds))
	var runs runHeap
	var begin int64
	for _, end := range s.runEnds {
		if end == begin {
			continue
		}
		next := &run{reader: bufio.NewReaderSize(io.NewSectionReader(s.disk.file, begin, end-begin), bufferSize)}
		if err := next.advance(); err != nil {
			return nil, err
		}
		runs = append(runs, next)
		begin = end
	}
	heap.Init(&runs)
	return runs, nil
}

// run reads one sorted run, whose least unvisited row is head.
type run struct {
	reader  *bufio.Reader
	head    row
	encoded [rowBytes]byte
}

func (r *run) advance() error {
	_, err := io.ReadFull(r.reader, r.encoded[:])
	for i := range r.head {
		r.head[i] = binary.LittleEndian.Uint64(r.encoded[8*i:])
	}
	return err
}

// runHeap implements heap.Interface.
type runHeap []*run

func (h *runHeap) Len() int           { return len(*h) }
func (h *runHeap) Less(i, j int) bool { return compareRows((*h)[i].head, (*h)[j].head) < 0 }
func (h *runHeap) Swap(i, j int)      { (*h)[i], (*h)[j] = (*h)[j], (*h)[i] }
func (h *runHeap) Push(next any)      { *h = append(*h, next.(*run)) }

func (h *runHeap) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
