package archive

import "testing"

// Only reading is pinned, since a compressor may change its output.
func TestReleasedTokenOpens(t *testing.T) {
	got, err := ParseToken("pos:eJwVjFEKgCAQRO8y30VumZnnSWxJ3NDoJ7p728cMjwczDw4uGwJOaVeqsfWn5IwOd6yNpSBQB6mcWBGLnaeRVr-42SoYpYHc5K22NaQzyf-ZpzH8UbFz2hHM-wF9aByv")
	if err != nil || got != `{"kind":"postgres-poll","version":1,"origin":"7453219876543210987/16384/16401","old":"812:812:","high":0}` {
		t.Error(got, err)
	}
}
