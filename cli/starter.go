package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/term"
)

const writeConfigFlag = "write-config"

func (a *app) writeStarter() error {
	starter, err := config.Starter(a.source, a.sinks, a.adapters)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(a.configFile, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644) //nolint:gosec // It holds no secret, and the daemon may be another user.
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s exists already, and was left as it is; name another file with -c", a.configFile)
	} else if err != nil {
		return err
	}
	_, err = file.WriteString(starter)
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, os.Remove(a.configFile))
	}
	return report(a, struct {
		File string `json:"file"`
	}{a.configFile}, "Wrote "+term.Printable(a.configFile)+". It has no password, so put any in PGPASSWORD or ~/.pgpass.\nEdit it, then run `relay init`.")
}
