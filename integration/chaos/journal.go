package main

import (
	"fmt"
	"os"
	"path/filepath"
	"time"
)

// journal is the record of a run, with times that match those in relay's logs.
type journal struct {
	file  *os.File
	began time.Time
}

func openJournal(dir string) (journal, error) {
	file, err := os.Create(filepath.Join(dir, "journal.log"))
	return journal{file, time.Now()}, err
}

func (j journal) note(format string, values ...any) {
	fmt.Fprintf(j.file, "time=%s %s\n", time.Now().Format("2006-01-02T15:04:05.000Z07:00"), fmt.Sprintf(format, values...))
}

// say also tells whoever is watching.
func (j journal) say(format string, values ...any) {
	j.note(format, values...)
	fmt.Printf("%5.0f s  %s\n", time.Since(j.began).Seconds(), fmt.Sprintf(format, values...))
}

func (j journal) close() { _ = j.file.Close() }
