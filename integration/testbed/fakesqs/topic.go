package fakesqs

import (
	"cmp"
	"encoding/xml"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
)

// Topic is an SNS topic with a queue subscribed for raw delivery. It speaks SNS's query
// protocol, and holds each message to the rules of both, since SNS drops what the queue refuses.
type Topic struct {
	*Queue
	ARN string
}

// StartTopic serves a topic, which is FIFO if its name says so.
func StartTopic(name string, behaviour Behaviour) (*Topic, error) {
	arn := "arn:aws:sns:eu-west-1:123456789012:" + name
	queue, err := start(name, behaviour, func(q *Queue, w http.ResponseWriter, r *http.Request) { (&Topic{q, arn}).serve(w, r) })
	return &Topic{queue, arn}, err
}

// topicCodes are SNS's names for SQS's errors.
var topicCodes = map[string]string{"AccessDenied": "AuthorizationError", "InvalidMessageContents": "InvalidParameter", "InvalidParameterValue": "InvalidParameter"}

type topicEntryResult struct {
	ID          string `xml:"Id"`
	Code        string `xml:",omitempty"`
	Message     string `xml:",omitempty"`
	SenderFault bool   `xml:",omitempty"`
}

type topicAttribute struct {
	Key   string `xml:"key"`
	Value string `xml:"value"`
}

type topicResult struct {
	XMLName    xml.Name
	Attributes []topicAttribute   `xml:"Attributes>entry"`
	Successful []topicEntryResult `xml:"Successful>member"`
	Failed     []topicEntryResult `xml:"Failed>member"`
}

func (t *Topic) serve(w http.ResponseWriter, r *http.Request) {
	action := r.PostFormValue("Action")
	result, fault := t.answer(r, action)
	w.Header().Set("Content-Type", "text/xml")
	if fault.Code != "" {
		w.WriteHeader(fault.Status)
		_, _ = fmt.Fprintf(w, "<ErrorResponse><Error><Code>%s</Code><Message>%s</Message></Error></ErrorResponse>", cmp.Or(topicCodes[fault.Code], fault.Code), fault.Message)
		return
	}
	result.XMLName.Local = action + "Result"
	body, _ := xml.Marshal(result) // Strings and booleans always encode.
	_, _ = fmt.Fprintf(w, "<%[1]sResponse>%s</%[1]sResponse>", action, body)
}

func (t *Topic) answer(r *http.Request, action string) (result topicResult, _ Fault) {
	if r.PostFormValue("TopicArn") != t.ARN {
		return result, Fault{Code: "NotFound", Status: http.StatusNotFound}
	}
	t.mutex.Lock()
	configured := t.behaviour.MaxMessageSize
	t.mutex.Unlock()
	entries, size := topicEntries(r.PostForm), 0
	for _, entry := range entries {
		size += entry.size()
	}
	if size > cmp.Or(configured, 256<<10) {
		return result, refusal("BatchRequestTooLong")
	}
	body, fault := t.act(r, action == "PublishBatch", entries)
	if configured > 0 && body.Attributes != nil {
		result.Attributes = []topicAttribute{{"MaximumMessageSize", strconv.Itoa(configured)}}
	}
	for _, stored := range body.Successful {
		result.Successful = append(result.Successful, topicEntryResult{ID: stored.ID})
	}
	for _, failed := range body.Failed {
		result.Failed = append(result.Failed, topicEntryResult{failed.ID, cmp.Or(topicCodes[failed.Code], failed.Code), failed.Message, failed.SenderFault})
	}
	return result, fault
}

func topicEntries(form url.Values) (entries []Entry) {
	for n := 1; ; n++ {
		member := fmt.Sprintf("PublishBatchRequestEntries.member.%d.", n)
		if !form.Has(member + "Id") {
			return entries
		}
		entry := Entry{ID: form.Get(member + "Id"), Body: form.Get(member + "Message"), Group: form.Get(member + "MessageGroupId"), Dedupe: form.Get(member + "MessageDeduplicationId")}
		entry.Attributes = map[string]struct{ DataType, StringValue string }{}
		for m := 1; ; m++ {
			attribute := fmt.Sprintf("%sMessageAttributes.entry.%d.", member, m)
			if !form.Has(attribute + "Name") {
				break
			}
			entry.Attributes[form.Get(attribute+"Name")] = struct{ DataType, StringValue string }{form.Get(attribute + "Value.DataType"), form.Get(attribute + "Value.StringValue")}
		}
		entries = append(entries, entry)
	}
}
