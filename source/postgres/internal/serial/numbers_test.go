package serial

import (
	"testing"

	"github.com/relay/relay/source/postgres/internal/catalog"
)

// However the holes overflow, a number that has not been read stays expected, and the highest one read does not.
func FuzzNumbers(f *testing.F) {
	f.Add([]byte{3, 1, 9, 5, 4, 2})
	var everyOther []byte
	for number := range byte(127) {
		everyOther = append(everyOther, 2*number)
	}
	f.Add(everyOther)
	f.Fuzz(func(t *testing.T, order []byte) {
		numbers, read := &Numbers{}, map[int64]bool{}
		for _, number := range order {
			read[int64(number)+1] = true
			numbers.Add(int64(number)+1, catalog.Column{})
		}
		for number := int64(1); number <= 256; number++ {
			if expected := numbers.Expects(number); !read[number] && !expected || read[number] && expected && number > numbers.Unsure {
				t.Fatalf("%+v expects %d: %t", numbers, number, expected)
			}
		}
		if len(numbers.Holes) > maxHoles || len(order) > 0 && numbers.Expects(numbers.Top) {
			t.Fatalf("%+v", numbers)
		}
	})
}
