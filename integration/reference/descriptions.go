package reference

import (
	"encoding/json"
	"regexp"
	"strings"

	"github.com/relay/relay/internal/config"
)

// pageLink matches a link that prose has made.
var pageLink = regexp.MustCompile(`\[[^]]*\]\(\.\./([^)]*)\)`)

// descriptions returns the rows of the config reference as the JSON that the binary embeds for `relay schema`.
func descriptions(daemon program) (string, error) {
	all := config.Descriptions{}
	k := newKeyReader(daemon)
	for _, holder := range keyHolders(daemon) {
		described := map[string]config.Description{}
		for _, row := range k.rows(holder.keys, "") {
			key, initial, text := strings.Trim(row[0], "`"), row[2], row[3]
			switch {
			case strings.HasPrefix(initial, required):
				text += " " + sentence(initial)
			case initial != "":
				text += " Default: " + initial + "."
			}
			text = strings.NewReplacer(`\<`, "<", `\*`, "*").Replace(pageLink.ReplaceAllString(text, "docs/$1"))
			described[key] = config.Description{Text: text, Required: initial == required}
		}
		all[holder.keys.String()] = described
	}
	text, err := json.MarshalIndent(all, "", "  ")
	return string(text) + "\n", err
}
